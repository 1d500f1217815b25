//go:build linux

package e2btest

import (
	"context"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"time"
)

// A Fault makes requests fail.
type Fault struct {
	Request string // a part of "METHOD /path", which for a process is followed by " as USER"
	Times   int
	Heard   bool          // the request is carried out, and only its reply fails
	Status  int           // 0 cuts the connection
	Delay   time.Duration // if set, the request is served this much later, and does not fail
	Before  func()        // if set, it runs first, and the request does not fail
	Header  http.Header   // of the reply
}

// Inject adds a fault. A request gets the first fault that matches it.
func (s *Service) Inject(fault Fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.faults = append(s.faults, &fault)
}

// Heal removes the faults, and returns how many of their times were left.
func (s *Service) Heal() (left int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fault := range s.faults {
		left += fault.Times
	}
	s.faults = nil
	return left
}

// TakeRequests returns those that have come since the last call, named as a [Fault] names them.
func (s *Service) TakeRequests() (requests []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests, s.requests = s.requests, nil
	return requests
}

// DropStreams cuts every open stream of a process.
func (s *Service) DropStreams() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for stream := range s.streams {
		stream.cut()
	}
}

type exchange struct{ cut context.CancelFunc }

func (s *Service) intercept(w http.ResponseWriter, r *http.Request) {
	name := r.Method + " " + r.URL.Path
	if user, _, ok := r.BasicAuth(); ok {
		name += " as " + user
	}
	ctx, cut := context.WithCancel(r.Context())
	defer cut()
	r, this := r.WithContext(ctx), &exchange{cut}

	s.mu.Lock()
	s.requests = append(s.requests, name)
	var fault *Fault
	matches := func(f *Fault) bool { return f.Times > 0 && strings.Contains(name, f.Request) }
	if i := slices.IndexFunc(s.faults, matches); i >= 0 {
		fault = s.faults[i]
		fault.Times--
	}
	if r.Header.Get("Content-Type") == streamType {
		s.streams[this] = true
	}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.streams, this)
	}()

	if fault == nil {
		s.route(w, r)
		return
	}
	if fault.Before != nil {
		fault.Before()
	}
	if fault.Delay > 0 || fault.Before != nil {
		time.Sleep(fault.Delay)
		s.route(w, r)
		return
	}
	if fault.Heard {
		s.route(httptest.NewRecorder(), r)
	}
	if fault.Status == 0 {
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), fault.Header)
	refuse(w, fault.Status, "an injected fault")
}
