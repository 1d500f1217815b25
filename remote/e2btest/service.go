//go:build linux

// Package e2btest is a fake for E2B: the control plane, the proxy and envd on one
// loopback port. Each sandbox really runs commands, in namespaces and a root of its
// own, with no network but its loopback. It needs root.
package e2btest

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/box"
)

// Key is the one API key that a Service accepts.
const Key = "e2b_0123456789abcdef"

// A Service knows the templates "base" and "other".
type Service struct {
	URL string

	tb      testing.TB
	root    string // an empty directory, on which each sandbox mounts its own
	control *http.ServeMux

	mu        sync.Mutex
	sandboxes map[string]*Sandbox // guarded by mu
	auth      Auth                // guarded by mu
	capacity  int                 // guarded by mu
	requests  []string            // guarded by mu
	faults    []*Fault            // guarded by mu
	streams   map[*exchange]bool  // guarded by mu
}

// An Auth is the way in which a cluster protects envd.
type Auth int

// The ways to protect envd.
const (
	EnvdToken    Auth = iota // E2B: envd checks envdAccessToken.
	TrafficToken             // newer CubeSandbox: the proxy checks trafficAccessToken.
	NoToken                  // older CubeSandbox
)

// A Sandbox is what a create asked for, and the result.
type Sandbox struct {
	ID       string            `json:"-"`
	Template string            `json:"templateID"`
	Timeout  int               `json:"timeout"`
	Secure   bool              `json:"secure"`
	Internet bool              `json:"allow_internet_access"`
	Metadata map[string]string `json:"metadata"`
	Network  struct {
		Public bool `json:"allowPublicTraffic"`
	} `json:"network"`

	auth    Auth
	token   string
	started time.Time
	ends    time.Time
	expiry  *time.Timer
	guest   *guest
}

// Start returns a service that ends with the test.
func Start(tb testing.TB) *Service {
	s := &Service{tb: tb, root: tb.TempDir(), control: http.NewServeMux(), capacity: 20}
	s.sandboxes, s.streams = map[string]*Sandbox{}, map[*exchange]bool{}
	s.control.HandleFunc("POST /sandboxes", s.create)
	s.control.HandleFunc("GET /v2/sandboxes", s.list)
	s.control.HandleFunc("GET /sandboxes/{id}", s.with(func(w http.ResponseWriter, _ *http.Request, b *Sandbox) {
		reply(w, http.StatusOK, b.describe(true))
	}))
	s.control.HandleFunc("POST /sandboxes/{id}/timeout", s.with(func(w http.ResponseWriter, r *http.Request, b *Sandbox) {
		b.expireAt(askedEnd(r))
		w.WriteHeader(http.StatusNoContent)
	}))
	s.control.HandleFunc("POST /sandboxes/{id}/connect", s.with(func(w http.ResponseWriter, r *http.Request, b *Sandbox) {
		if end := askedEnd(r); end.After(b.ends) {
			b.expireAt(end)
		}
		reply(w, http.StatusOK, b.describe(true))
	}))
	s.control.HandleFunc("DELETE /sandboxes/{id}", s.with(func(w http.ResponseWriter, _ *http.Request, b *Sandbox) {
		s.kill(b.ID)
		w.WriteHeader(http.StatusNoContent)
	}))
	server := httptest.NewServer(http.HandlerFunc(s.intercept))
	s.URL = server.URL
	tb.Cleanup(func() {
		for _, b := range s.Sandboxes() {
			s.Kill(b.ID)
		}
		server.Close()
	})
	return s
}

// Site returns the account that uses the service.
func (s *Service) Site() box.Site {
	return box.Site{Account: box.Account{APIKey: Key, APIURL: s.URL, SandboxURL: s.URL, Template: "base"}}
}

// Environ returns the variables that lead a client here, and nowhere else.
func (s *Service) Environ() []string {
	return []string{"E2B_API_KEY=" + Key, "E2B_API_URL=" + s.URL, "E2B_SANDBOX_URL=" + s.URL, "E2B_DOMAIN=invalid"}
}

// Sandboxes returns the running sandboxes, oldest first.
func (s *Service) Sandboxes() []*Sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.sandboxes), func(a, b *Sandbox) int { return a.started.Compare(b.started) })
}

// SetCapacity sets how many sandboxes the team may run at once.
func (s *Service) SetCapacity(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.capacity = n
}

// SetAuth sets how new sandboxes are protected.
func (s *Service) SetAuth(auth Auth) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.auth = auth
}

// Kill ends a sandbox without telling its client.
func (s *Service) Kill(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kill(id)
}

func (s *Service) kill(id string) {
	if b := s.sandboxes[id]; b != nil {
		delete(s.sandboxes, id)
		b.expiry.Stop()
		b.guest.stop()
	}
}

type object = map[string]any

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func refuse(w http.ResponseWriter, status int, format string, args ...any) {
	reply(w, status, object{"code": status, "message": fmt.Sprintf(format, args...)})
}

func (s *Service) route(w http.ResponseWriter, r *http.Request) {
	id := r.Header.Get("E2b-Sandbox-Id")
	s.mu.Lock()
	b := s.sandboxes[id]
	s.mu.Unlock()
	switch key := r.Header.Get("X-API-Key"); {
	case id == "" && key != Key:
		refuse(w, http.StatusUnauthorized, "Invalid API key %s", key)
	case id == "":
		s.control.ServeHTTP(w, r)
	case b == nil:
		refuse(w, http.StatusBadGateway, "The sandbox was not found")
	case b.auth == TrafficToken && !b.Network.Public && r.Header.Get("E2b-Traffic-Access-Token") != b.token:
		refuse(w, http.StatusForbidden, "forbidden")
	case b.auth == EnvdToken && r.URL.Path != "/health" && b.Secure && r.Header.Get("X-Access-Token") != b.token:
		refuse(w, http.StatusUnauthorized, "unauthorized access, please provide a valid access token")
	default:
		if key != "" {
			s.tb.Errorf("%s took the API key into a sandbox", r.URL.Path)
		}
		_ = http.NewResponseController(w).EnableFullDuplex() // or the reply's start would cut off the proxy's reading
		b.guest.proxy.ServeHTTP(w, r)
	}
}

func (s *Service) with(handle func(http.ResponseWriter, *http.Request, *Sandbox)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if b := s.sandboxes[r.PathValue("id")]; b != nil {
			handle(w, r, b)
		} else {
			refuse(w, http.StatusNotFound, "sandbox %q doesn't exist or you don't have access to it", r.PathValue("id"))
		}
	}
}

func (s *Service) create(w http.ResponseWriter, r *http.Request) {
	b := &Sandbox{ID: "i" + strings.ToLower(rand.Text()[:20]), Timeout: 15, Internet: true}
	b.Network.Public, b.token, b.started = true, rand.Text(), time.Now()
	err := json.NewDecoder(r.Body).Decode(b)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch b.auth = s.auth; {
	case err != nil || b.Timeout <= 0 || b.Timeout > 3600 || !b.Network.Public && !b.Secure:
		refuse(w, http.StatusBadRequest, "invalid request")
	case b.Template != "base" && b.Template != "other":
		refuse(w, http.StatusNotFound, "template '%s' not found", b.Template)
	case len(s.sandboxes) >= s.capacity:
		refuse(w, http.StatusTooManyRequests, "you have reached the maximum number of concurrent E2B sandboxes")
	default:
		if b.guest, err = startGuest(s.root); err != nil {
			s.tb.Errorf("start a sandbox: %v", err)
			refuse(w, http.StatusBadRequest, "%v", err)
			return
		}
		s.sandboxes[b.ID], b.expiry = b, time.AfterFunc(time.Hour, func() { s.Kill(b.ID) })
		b.expireAt(time.Now().Add(time.Duration(b.Timeout) * time.Second))
		reply(w, http.StatusCreated, b.describe(true))
	}
}

func askedEnd(r *http.Request) time.Time {
	var asked struct{ Timeout int }
	_ = json.NewDecoder(r.Body).Decode(&asked) // none expires it
	return time.Now().Add(time.Duration(asked.Timeout) * time.Second)
}

func (b *Sandbox) expireAt(end time.Time) {
	b.ends = end
	b.expiry.Reset(time.Until(end))
}

func (b *Sandbox) describe(withToken bool) object {
	described := object{
		"sandboxID": b.ID, "templateID": b.Template, "clientID": "0", "envdVersion": "0.6.13", "state": "running",
		"metadata": b.Metadata, "startedAt": b.started, "endAt": b.ends, "cpuCount": 2, "memoryMB": 512, "diskSizeMB": 1024,
	}
	switch {
	case withToken && b.auth == EnvdToken && b.Secure:
		described["envdAccessToken"] = b.token
	case withToken && b.auth == TrafficToken && !b.Network.Public:
		described["trafficAccessToken"] = b.token
	}
	return described
}

// list has pages of two, so that every client has to paginate.
func (s *Service) list(w http.ResponseWriter, r *http.Request) {
	filter, _ := url.QueryUnescape(r.URL.Query().Get("metadata"))
	wanted, _ := url.ParseQuery(filter)
	found := slices.DeleteFunc(s.Sandboxes(), func(b *Sandbox) bool {
		for key := range wanted {
			if b.Metadata[key] != wanted.Get(key) {
				return true
			}
		}
		return false
	})
	skip, _ := strconv.Atoi(r.URL.Query().Get("nextToken"))
	limit, _ := strconv.Atoi(r.URL.Query().Get("limit"))
	end := skip + min(cmp.Or(limit, 2), 2)
	if end < len(found) {
		w.Header().Set("X-Next-Token", strconv.Itoa(end))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	page := []object{}
	for _, b := range found[min(skip, len(found)):min(end, len(found))] {
		page = append(page, b.describe(false))
	}
	reply(w, http.StatusOK, page)
}
