package service

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"langbox/box"
	"langbox/runtime/audit/logs"
)

const followInterval = 100 * time.Millisecond

// A LogQuery selects logs.
type LogQuery struct {
	Name    string // of a session, as for [Socket.Kill]; "" for every session
	Process string // "" for the session's own log and those of all its processes
	Tail    int    // how many lines of each log; negative for all
	Follow  bool
}

// Logs passes each selected log to show, those of failures last.
// With query.Follow, it then passes on new entries until ctx ends.
func (s Socket) Logs(ctx context.Context, query LogQuery, show func(*logs.Log) error) error {
	values := url.Values{"name": {query.Name}, "process": {query.Process}, "tail": {strconv.Itoa(query.Tail)}}
	if query.Follow {
		values.Set("follow", "1")
	}
	response, err := s.send(ctx, http.MethodGet, address(pathLogs, values), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()

	for decoder := json.NewDecoder(response.Body); ; {
		var l logs.Log
		switch err := decoder.Decode(&l); {
		case errors.Is(err, io.EOF) && !query.Follow:
			return nil
		case err != nil:
			return fmt.Errorf("%w: %w", errClosed, err)
		}
		if err := show(&l); err != nil {
			return err
		}
	}
}

func (r *Registry) serveLogs(w http.ResponseWriter, request *http.Request, user box.User) error {
	wanted := func(name logs.Name) bool { return sees(user.UID, name.UID) }
	if request.FormValue("name") != "" {
		session, process, err := r.find(request, user)
		if err != nil {
			return err
		}
		wanted = func(name logs.Name) bool {
			return name == session.logName(process) || process == "" && name == session.logName(name.Process)
		}
	}
	found, position := r.runtime.Logs().Read(0, wanted)
	if tail, err := strconv.Atoi(request.FormValue("tail")); err == nil && tail >= 0 {
		for i := range found {
			found[i].Tail(tail)
		}
	}
	// The end of the output is what stays on the screen.
	slices.SortStableFunc(found, func(a, b logs.Log) int { return importance(&a) - importance(&b) })

	encoder, controller := json.NewEncoder(w), http.NewResponseController(w)
	_ = controller.SetWriteDeadline(time.Time{}) // A pager reads slowly, and a follower stays for long.
	for {
		for _, l := range found {
			_ = encoder.Encode(l) // Flush reports a failure.
		}
		if controller.Flush() != nil || request.FormValue("follow") == "" {
			return nil //nolint:nilerr // the client has left
		}
		select {
		case <-request.Context().Done():
			return nil
		case <-time.After(followInterval):
			found, position = r.runtime.Logs().Read(position, wanted)
		}
	}
}

func importance(l *logs.Log) (rank int) {
	if l.Process != "" {
		rank++
	}
	if l.Failed {
		rank += 2
	}
	return rank
}

// failedProcesses counts the managed processes that have failed in the last day, and have not started again.
func (r *Registry) failedProcesses(user box.User) int {
	return len(slices.DeleteFunc(r.endedLogs(user), func(l logs.Log) bool {
		return l.Process == "" || !l.Failed || time.Since(l.EndedAt) > 24*time.Hour
	}))
}

func (r *Registry) endedLogs(user box.User) []logs.Log {
	all, _ := r.runtime.Logs().Read(0, func(name logs.Name) bool { return sees(user.UID, name.UID) })
	return slices.DeleteFunc(all, func(l logs.Log) bool { return l.EndedAt.IsZero() })
}
