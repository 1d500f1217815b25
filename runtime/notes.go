package runtime

import (
	"fmt"
	"regexp"
	"strings"

	"langbox/box"
	"langbox/runtime/session"
)

// A model can act only on what comes back. So when langbox is the cause of a failure, one line of stderr says so.

const notePrefix = "[langbox] "

// Notes returns what the author of the command should be told beyond its output.
func (o *Outcome) Notes(limits box.Limits) (notes []string) {
	switch {
	case o.Usage.LimitHit == box.Memory:
		notes = append(notes, fmt.Sprintf(notePrefix+"Out of memory: a process was killed for exceeding the limit of %d MB (memory_mb).", limits.MemoryMB))
	case o.Usage.LimitHit == box.PIDs && o.Code != 0:
		notes = append(notes, fmt.Sprintf(notePrefix+"The limit of %d processes and threads (pids_limit) was reached.", limits.PIDs))
	case o.Usage.LimitHit == box.CeilingMemory || o.Usage.LimitHit == box.MachineMemory:
		notes = append(notes, notePrefix+"Out of memory: a process was killed because "+o.Usage.LimitHit.Shortage()+
			". This session's own limit was not the cause. Use less memory, or try again later.")
	case o.Usage.LimitHit == box.CeilingPIDs && o.Code != 0:
		notes = append(notes, notePrefix+"A process could not be started because "+o.Usage.LimitHit.Shortage()+". Try again later.")
	case o.Usage.LimitHit == box.MachineDisk:
		notes = append(notes, notePrefix+"Out of space: the command was killed because "+box.MachineDisk.Shortage()+
			". Delete the large files that it has written.")
	}
	if o.DiskFull {
		notes = append(notes, notePrefix+"Out of space: "+box.MachineDisk.Shortage()+noWrites)
	} else if o.overQuota != nil {
		notes = append(notes, notePrefix+"Out of space: "+o.overQuota.Error()+noWrites)
	}
	if o.BackgroundKill != "" {
		notes = append(notes, notePrefix+"Background processes were killed because "+o.BackgroundKill.Shortage()+".")
	}
	for _, refusal := range o.Refused {
		notes = append(notes, notePrefix+"Network access refused: "+refusal+".")
	}
	if o.NoRoute && o.failed() && !o.Shared {
		notes = append(notes, networkOffNote)
	}
	return notes
}

func (o *Outcome) failed() bool { return o.Code != 0 || o.TimedOut }

const noWrites = ". Commands cannot write to files until some are deleted."

const networkOffNote = notePrefix + "The network is off in this sandbox (network: off), so nothing can be downloaded or looked up."

// The kernel counts failed connections only for a whole sandbox, and failed writes not at all.
// These are the words of C libraries and language runtimes, by which a command's own output shows that it was affected.
var (
	networkErrors = regexp.MustCompile(`(?i)network is unreachable|temporary failure (in name resolution|resolving)|could(n't| not) resolve|EAI_AGAIN|ENETUNREACH|UnknownHostException`)
	spaceErrors   = regexp.MustCompile(`(?i)no space left on device|disk quota exceeded|ENOSPC|EDQUOT`)
)

// notesFor is [Outcome.Notes] for a command whose output is known.
func (w *Workspace) notesFor(s *session.Session, r *Result) []string {
	notes := r.Notes(s.Spec.Limits)
	shows := func(words *regexp.Regexp) bool {
		const window = 4096 // an error is near the end
		end := func(text string) string { return text[max(0, len(text)-window):] }
		return words.MatchString(end(r.Stderr)) || r.failed() && words.MatchString(end(r.Stdout))
	}
	if r.NoRoute && (r.Shared || !r.failed()) && shows(networkErrors) {
		notes = append(notes, networkOffNote)
	}
	if shows(spaceErrors) {
		if limit := s.Sandbox().StorageLimit(); limit != "" {
			notes = append(notes, notePrefix+"Out of space: "+limit+".")
		}
	}
	if last := w.replacedSandbox(s); last != "" {
		why := ""
		if cause, evicted := w.principal.runtime.evictions.Load(last); evicted {
			why = ", to free its files: " + cause.(box.Resource).Shortage()
		}
		kept := "Files in " + s.Spec.Workspace.MountPath + " are kept."
		if !s.Spec.HasHostWorkspace() {
			kept = "So are the files in " + s.Spec.Workspace.MountPath + "."
		}
		notes = append(notes, notePrefix+"The sandbox was replaced after the last command"+why+". Files in /tmp and HOME, and background processes, are gone. "+kept)
	}
	return notes
}

// replacedSandbox returns, once, the id of the other sandbox in which the session's last command ran.
func (w *Workspace) replacedSandbox(s *session.Session) string {
	if !s.FirstResult() {
		return ""
	}
	p := w.principal
	name := strings.Join([]string{fmt.Sprint(p.identity.User.UID), w.namespace, s.ID}, "\x00")
	if last := p.runtime.State.SwapSandbox(name, s.Sandbox().ID); last != s.Sandbox().ID {
		return last
	}
	return ""
}
