package packages

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"io"
	"net/url"
	"path"
	"regexp"
	"strings"
)

const pypiJSON = "application/vnd.pypi.simple.v1+json"

// pypi is the protocol of a Python package index: PEP 503, and PEP 691 for JSON.
var pypi = &protocol{
	name: "pypi",
	questions: []question{
		// `pip config` does not know pip's default.
		{[]string{"pip3", "install", "--help"}, `--index-url .*\(default:? (\S+?)\)`},
		{[]string{"uv", "pip", "compile", "--offline", "--no-cache", "--emit-index-url", "-"}, `(?m)^--index-url (\S+)$`},
	},
	formats:   [2]string{pypiJSON + ", application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01", "text/html"},
	preferred: pypiJSON,
	probe:     "pip/",
	pageType:  regexp.MustCompile(`(?i)^(text/html|application/vnd\.pypi\.simple)`),
	archive:   regexp.MustCompile(`pip-\d`),
	route:     routePyPI,
	list:      listPyPI,
	settings: func(u *upstream, dir string) (map[string]string, []string) {
		// uv writes this text into lock files, and its own default has no final slash.
		address := strings.TrimSuffix(u.index.String(), "/")
		pip := "[global]\nindex-url = " + address + "\n"
		if u.index.Scheme == "http" {
			pip += "trusted-host = " + u.index.Host + "\n"
		}
		files := map[string]string{"pip/pip.conf": pip, "uv/uv.toml": fmt.Sprintf("index-url = %q\n", address)}
		// uv reads only the first file that it finds, so /etc must come earlier for /etc/uv/uv.toml to apply.
		return files, []string{"XDG_CONFIG_DIRS=/etc/xdg:/etc:" + dir}
	},
}

var (
	pypiProject = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*/$`)

	// The name of a wheel's project has no hyphen, and the version of a source archive has none.
	pypiArchive = regexp.MustCompile(
		`^(?:(\w[\w.]*)-[\w.!+-]+\.whl|(\w[\w.-]*)-[\w.!+]+\.(?:tar\.gz|zip))(?:\.metadata)?$`)
	separators = regexp.MustCompile(`[-_.]+`)

	pypiLink = regexp.MustCompile(`^(?i:href)=["']?([^"'#]+)#sha256=([[:xdigit:]]{64})`)
)

func routePyPI(index, u *url.URL) (project, archive string) {
	if rest, below := cutIndex(index, u); below && pypiProject.MatchString(rest) {
		return rest, ""
	}
	if match := pypiArchive.FindStringSubmatch(path.Base(u.Path)); match != nil {
		return separators.ReplaceAllString(strings.ToLower(match[1]+match[2]), "-") + "/", match[0]
	}
	return "", ""
}

func listPyPI(body io.Reader, contentType string, add func(link string, digest []byte)) error {
	addHex := func(link, text string) {
		digest, _ := hex.DecodeString(text) // An archive with an invalid digest is not cached.
		add(link, digest)
	}
	if strings.Contains(contentType, "json") {
		type file struct {
			URL    string
			Hashes struct{ SHA256 string }
		}
		return eachElement(body, "files", func(f *file) { addHex(f.URL, f.Hashes.SHA256) })
	}
	words := bufio.NewScanner(body)
	for words.Split(bufio.ScanWords); words.Scan(); {
		if match := pypiLink.FindSubmatch(words.Bytes()); match != nil {
			addHex(string(match[1]), string(match[2]))
		}
	}
	return words.Err()
}
