package audit

import (
	"fmt"
	"time"

	"langbox/box"
	"langbox/runtime/audit/logs"
)

// LogName names the log of a managed process, or the session's own log if process is "".
func (s Source) LogName(process string) logs.Name {
	return logs.Name{UID: s.UID, Instance: s.Instance, Workspace: s.Workspace, Session: s.Session, Process: process}
}

// log adds an event to the logs that `langbox logs` shows.
func (r *Recorder) log(e *Event, ended string) {
	name, text := e.LogName(e.Process), e.status(ended)
	if e.Process == "" && r.full {
		text = clip(commandText(e.Command), maxName) + ": " + text
	} else if e.Process == "" || !e.ran() {
		text = Summary(e.Command) + ": " + text
	}
	if e.ExecUID != nil {
		text = fmt.Sprintf("(langbox exec by user %d) %s", *e.ExecUID, text)
	}
	switch {
	case !e.ran():
		r.Logs.Refuse(name, text)
	case e.Process != "":
		r.Logs.End(name, text, e.Failed())
	default:
		r.Logs.Note(name, text)
	}
}

// Failed reports whether a managed process ended with an error, although nobody had stopped it.
func (e *Event) Failed() bool { return e.Code != 0 && !e.Stopped }

func (e *Event) status(ended string) string {
	if !e.ran() {
		return fmt.Sprint("not started: ", e.Err)
	}
	text := ended
	switch {
	case e.Stopped:
		text = "stopped"
	case ended == timedOut:
		text = "timed out"
	case ended == exited:
		text = fmt.Sprint("exited with ", e.Code)
	}
	text += " after " + e.Duration.Round(time.Millisecond).String()
	if hit := e.Usage.LimitHit; hit != "" && hit != box.CPU {
		text += "; limit hit: " + string(hit)
	}
	if len(e.Refused) > 0 {
		text += "; network access refused: " + e.Refused[0]
	}
	if e.Err != nil {
		text += "; " + e.Err.Error()
	}
	return text
}
