package packages

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"langbox/internal/gateway/netpolicy"
)

const (
	askTimeout = 20 * time.Second

	// maxOrigins is how many servers one index can have: its own, and those of its archives.
	maxOrigins = 4
)

// A protocol is what differs between npm and Python's packages.
type protocol struct {
	name      string     // of the operator's key
	questions []question // the first program that the host has is asked

	// formats are the Accept headers for pages. A program that accepts the type preferred gets the first.
	formats   [2]string
	preferred string

	// probe is a page that shows whether the index is usable, and which servers have its archives.
	// A usable page has a type that matches pageType, and a body that matches archive.
	probe             string
	pageType, archive *regexp.Regexp

	// route returns the page of the project that a URL belongs to, relative to the index.
	// If the URL is not that page, route also returns the file's name.
	route func(index, u *url.URL) (project, file string)
	list  lister

	// settings returns files that point programs at the index, and the variables with which programs find them in dir.
	// They are system-wide files, because a variable that named the index would override the user's own files.
	settings func(u *upstream, dir string) (files map[string]string, env []string)
}

// A question makes a program print its index. It sends no request.
type question struct {
	command []string
	answer  string // a regular expression
}

// ask returns the index that the host's own program would use, and whether npm says that it is its default.
func (p *protocol) ask(ctx context.Context) (index string, isDefault bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	for _, q := range p.questions {
		cmd := exec.CommandContext(ctx, q.command[0], q.command[1:]...)
		// The programs read settings from their working directory, which a sandbox may be able to write.
		cmd.Dir, cmd.Env, cmd.WaitDelay = "/", append(os.Environ(), "COLUMNS=4096", "NO_COLOR=1"), time.Second
		output, err := cmd.Output()
		if errors.Is(err, exec.ErrNotFound) {
			continue
		} else if match := regexp.MustCompile(q.answer).FindSubmatch(output); match != nil {
			return string(match[1]), !strings.Contains(string(output), overriddenRegistry), nil
		}
		return "", false, fmt.Errorf("`%s` names no index: set packages.%s", strings.Join(q.command, " "), p.name)
	}
	program := p.questions[0].command[0]
	return "", false, fmt.Errorf("this machine has no %s to ask for its index: set packages.%s", program, p.name)
}

// ParseIndex parses the URL of an index. The error does not repeat the URL, which may contain a password.
func ParseIndex(text string) (*url.URL, error) {
	index, err := url.Parse(text)
	if err != nil {
		return nil, errors.New("must be a URL")
	}
	origin, err := netpolicy.OriginOf(index)
	if err != nil {
		return nil, err
	}
	if index.User != nil || index.RawQuery != "" {
		return nil, errors.New("must have no password and no query, because every sandbox can read the URL")
	}
	clean := origin.URL()
	clean.Path = strings.TrimRight(index.Path, "/") + "/"
	clean.RawPath = strings.TrimRight(index.EscapedPath(), "/") + "/" // GitLab names a project as group%2Fname.
	return clean, nil
}

// cutIndex returns the path of a URL below an index.
func cutIndex(index, u *url.URL) (rest string, below bool) {
	rest, below = strings.CutPrefix(u.Path, index.Path)
	return rest, below && u.Scheme == index.Scheme && u.Host == index.Host
}

// An upstream is the index for one protocol.
type upstream struct {
	*protocol
	index     *url.URL // its path ends in a slash
	isDefault bool     // npm needs no setting to use the index
	missing   error    // why index is nil
	silentAt  atomic.Pointer[time.Time]
}

func newUpstream(ctx context.Context, p *protocol, configured string, publicPath bool) *upstream {
	u := &upstream{protocol: p}
	if configured == "" {
		if configured, u.isDefault, u.missing = p.ask(ctx); u.missing != nil {
			return u
		}
	}
	if u.index, u.missing = ParseIndex(configured); u.missing != nil {
		u.missing = fmt.Errorf("this machine's index %w: set packages.%s", u.missing, p.name)
	} else if !publicPath && mayHoldToken(u.index.Path) {
		u.missing = fmt.Errorf("the path of the index at %s may hold a token, which every sandbox could read: "+
			"set packages.%s to another index, or `packages.public_paths: true` if it holds none", u.index.Host, p.name)
		u.index = nil
	}
	return u
}

var (
	// plainWord matches a word, a word with a version, or the number of a project. A random token is none of these.
	plainWord = regexp.MustCompile(`^([A-Z]?[a-z]{1,12}\d{0,3}|\d{1,9})$`)

	// tokenWord matches the words with which people and services mark a token.
	tokenWord = regexp.MustCompile(`(?i)token|secret|passw|^(t|tok|auth|priv|pass|(api)?key)\d*$`)
)

// mayHoldToken reports whether the path of an index is anything but short names made of plain words.
func mayHoldToken(path string) bool {
	const maxWords = 5
	for name := range strings.SplitSeq(path, "/") {
		words := strings.FieldsFunc(name, func(r rune) bool { return strings.ContainsRune("-_.+@", r) })
		if len(words) > maxWords {
			return true
		}
		for _, word := range words {
			if !plainWord.MatchString(word) || tokenWord.MatchString(word) {
				return true
			}
		}
	}
	return false
}

// silent reports whether the upstream has lately let a request wait, and then failed.
func (u *upstream) silent() bool {
	at := u.silentAt.Load()
	return at != nil && time.Since(*at) < silentFor
}

// await returns the outcome of a page's download. Only the failure of a known page can make the upstream
// count as silent, because a sandbox can invent a name at which the upstream fails.
func (u *upstream) await(ctx context.Context, d *download, known bool) error {
	err := d.await(ctx)
	switch status, _ := errors.AsType[statusError](err); {
	case errors.Is(err, errStored):
		u.silentAt.Store(nil)
	case known && isDown(err) && !status.healthy() && ctx.Err() == nil && time.Since(d.began) > slowFailure:
		u.silentAt.Store(new(time.Now()))
	}
	return err
}

func (u *upstream) probePage() page { return u.pages(u.probe)[0] }

// pages returns a project's page in each format.
func (u *upstream) pages(project string) []page {
	address := u.index.String() + project
	return []page{{address, u.formats[0], u.list}, {address, u.formats[1], u.list}}
}

// An Index says what sandboxes get of one upstream.
type Index struct {
	Name    string // npm or pypi
	URL     string
	Origins []netpolicy.Origin // whose requests go to [Cache.Handle]
	Unused  error              // why sandboxes get nothing of this index
	Silent  error              // why the index could not be probed
	Doubt   error              // why the URL may be wrong; a private index is used all the same

	Files map[string]string // by their path in Options.SettingsDir
	Env   []string          // as NAME=value
}

// describe returns what sandboxes get of an upstream that is usable. It sends no request.
func (c *Cache) describe(u *upstream) Index {
	index := Index{Name: u.name, Unused: u.missing}
	if u.missing == nil {
		origin, _ := netpolicy.OriginOf(u.index) // ParseIndex has checked it.
		index.URL, index.Origins = u.index.String(), c.addOrigins([]netpolicy.Origin{origin}, u.probePage())
		index.Files, index.Env = u.settings(u, c.SettingsDir)
	}
	return index
}

// probe finds out whether sandboxes can use an upstream.
// They are not pointed at one that would fail, because their programs' defaults may work.
func (c *Cache) probe(u *upstream) Index {
	index := c.describe(u)
	if index.Unused != nil {
		return index
	}
	unused := func(why error) Index { return Index{Name: u.name, URL: index.URL, Unused: why} }
	if err := c.Check(c.ctx, index.Origins[0]); err != nil {
		return unused(err)
	}

	d, _ := c.fetch(u.probePage())
	err := u.await(c.ctx, d, true)
	index = c.describe(u) // The page names the servers of the archives.
	status, _ := errors.AsType[statusError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notJSON := errors.AsType[*json.SyntaxError](err)
	switch {
	case untrusted || status == http.StatusUnauthorized || status == http.StatusForbidden:
		return unused(err)
	case notJSON || c.hasWrongProbe(u):
		return unused(fmt.Errorf("%s is not a page of a package index: correct packages.%s", u.probePage().url, u.name))
	case status.healthy():
		index.Doubt = fmt.Errorf("for %s, %w", u.probePage().url, err)
	case !errors.Is(err, errStored) && !errors.Is(err, errUnchanged):
		index.Silent = err
	}
	return index
}

// hasWrongProbe reports whether the stored page is of no use to an installer, as a page for logging in is.
func (c *Cache) hasWrongProbe(u *upstream) bool {
	stored := c.openPage(u.probePage())
	if stored == nil {
		return false
	}
	defer stored.Close()
	body := bufio.NewReader(io.NewSectionReader(stored, 0, stored.Body))
	return !u.pageType.MatchString(stored.Type) || !u.archive.MatchReader(body)
}

// addOrigins adds the servers of the archives on a page.
// They must be known before a sandbox starts, because its certificates name them.
func (c *Cache) addOrigins(origins []netpolicy.Origin, p page) []netpolicy.Origin {
	if stored := c.openPage(p); stored != nil {
		defer stored.Close()
		stored.listing("", func(e entry) {
			scheme, host, _ := strings.Cut(e.origin, "://")
			origin, err := netpolicy.OriginOf(&url.URL{Scheme: scheme, Host: host})
			if err == nil && len(origins) < maxOrigins && !slices.Contains(origins, origin) {
				origins = append(origins, origin)
			}
		})
	}
	return origins
}
