package packages

import (
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"
)

// These files point the clients of an npm registry at the index.
const (
	NpmrcFile  = "npmrc"
	YarnrcFile = "yarnrc.yml"

	// GlobalNpmrc is where a sandbox must copy NpmrcFile, because `npm config set -g` writes to it.
	GlobalNpmrc = "/dev/shm/.npmrc"
)

// overriddenRegistry starts the line with which `npm config list` shows a value that is not in force.
const overriddenRegistry = "\n; registry = "

// npm is the protocol of an npm registry. npm reaches the cache over TLS, because with plain HTTP
// it would send a user's token unencrypted whenever it goes around the cache.
var npm = &protocol{
	name: "npm",
	questions: []question{
		{[]string{"npm", "config", "list", "-l", "--no-update-notifier", "--logs-dir=/dev/null"}, `(?m)^registry = "(\S+)"`},
	},
	formats:   [2]string{"application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8", "application/json"},
	preferred: "application/vnd.npm.install-v1+json",
	probe:     "semver",
	pageType:  regexp.MustCompile(``),
	archive:   regexp.MustCompile(`"versions"`),
	route:     routeNPM,
	list:      listNPM,
	settings:  npmFiles,
}

func npmFiles(u *upstream, _ string) (files map[string]string, env []string) {
	address := u.index.String()
	// With an empty HOME, npm would look for a newer npm in every session.
	files = map[string]string{NpmrcFile: "registry=" + address + "\nupdate-notifier=false\n"}
	env = []string{"NPM_CONFIG_GLOBALCONFIG=" + GlobalNpmrc}
	if u.isDefault { // These two settings override some of the user's own, so only a mirror is worth them.
		return files, env
	}
	files[YarnrcFile] = fmt.Sprintf("npmRegistryServer: %q\nunsafeHttpWhitelist: [%q]\n", address, u.index.Hostname())
	return files, append(env, "BUN_CONFIG_REGISTRY="+address) // bun reads no file outside HOME and the project.
}

// npmPath matches a package's name, which may be followed by one of its archives.
var npmPath = regexp.MustCompile(`^((?:@[\w.-]+/)?\w[\w.-]*)(?:/-/(?:@[\w.-]+/)?([\w.+-]+\.tgz))?$`)

func routeNPM(index, u *url.URL) (project, archive string) {
	rest, below := cutIndex(index, u)
	if match := npmPath.FindStringSubmatch(rest); below && match != nil {
		return strings.Replace(match[1], "/", "%2f", 1), match[2]
	}
	return "", ""
}

// preventUnusedCopy keeps npx from storing an archive or a full page, which costs CPU time and scratch space.
// To run a program again, npx needs only the unpacked files and the program's abbreviated page.
func preventUnusedCopy(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Npm-Command") == "exec" {
		w.Header().Set("Cache-Control", "no-store")
	}
}

// auditTimeout limits the audit that npm requests during an installation. npm succeeds without that audit,
// but waits five minutes for it, so a silent upstream would hold up packages that are all in the cache.
func auditTimeout(r *http.Request, u *upstream) (timeout time.Duration, limited bool) {
	isAudit := r.Method == http.MethodPost && strings.Contains(r.URL.Path, "/-/npm/v1/security/")
	switch command := r.Header.Get("Npm-Command"); {
	case !isAudit || command == "" || command == "audit":
		return 0, false
	case command == "exec" || u.silent(): // npx never shows the report.
		return 0, true
	}
	return maxWait, true
}

func listNPM(body io.Reader, _ string, add func(link string, digest []byte)) error {
	type version struct {
		Dist struct{ Tarball, Integrity, Shasum string }
	}
	return eachElement(body, "versions", func(v *version) {
		digest, _ := hex.DecodeString(v.Dist.Shasum) // An archive with an invalid digest is not cached.
		for word := range strings.FieldsSeq(v.Dist.Integrity) {
			_, encoded, _ := strings.Cut(word, "-")
			other, err := base64.StdEncoding.DecodeString(encoded)
			if err == nil && len(other) > len(digest) && hashes[len(other)] != nil {
				digest = other
			}
		}
		add(v.Dist.Tarball, digest)
	})
}
