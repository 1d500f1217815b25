package session

import (
	"fmt"
	"regexp"

	"langbox/box"
)

// A model can act only on what comes back. So when langbox is the cause of a failure, one line of stderr says so.

const notePrefix = "[langbox] "

// notes returns what the author of the command should be told beyond its output.
func notes(r *box.Result, limits box.Limits, overQuota error) (notes []string) {
	switch {
	case r.Usage.LimitHit == box.Memory:
		notes = append(notes, fmt.Sprintf(notePrefix+"Out of memory: a process was killed for exceeding the limit of %d MB (memory_mb).", limits.MemoryMB))
	case r.Usage.LimitHit == box.PIDs && r.Code != 0:
		notes = append(notes, fmt.Sprintf(notePrefix+"The limit of %d processes and threads (pids_limit) was reached.", limits.PIDs))
	case r.Usage.LimitHit == box.CeilingMemory || r.Usage.LimitHit == box.MachineMemory:
		notes = append(notes, notePrefix+"Out of memory: a process was killed because "+r.Usage.LimitHit.Shortage()+
			". This session's own limit was not the cause. Use less memory, or try again later.")
	case r.Usage.LimitHit == box.CeilingPIDs && r.Code != 0:
		notes = append(notes, notePrefix+"A process could not be started because "+r.Usage.LimitHit.Shortage()+". Try again later.")
	case r.Usage.LimitHit == box.MachineDisk:
		notes = append(notes, notePrefix+"Out of space: the command was killed because "+box.MachineDisk.Shortage()+
			". Delete the large files that it has written.")
	}
	if r.DiskFull {
		notes = append(notes, notePrefix+"Out of space: "+box.MachineDisk.Shortage()+noWrites)
	} else if overQuota != nil {
		notes = append(notes, notePrefix+"Out of space: "+overQuota.Error()+noWrites)
	}
	if r.BackgroundKill != "" {
		notes = append(notes, notePrefix+"Background processes were killed because "+r.BackgroundKill.Shortage()+".")
	}
	for _, refusal := range r.Refused {
		notes = append(notes, notePrefix+"Network access refused: "+refusal+".")
	}
	if r.NoRoute && failed(r) && !r.Shared {
		notes = append(notes, networkOffNote)
	}
	return notes
}

func failed(r *box.Result) bool { return r.Code != 0 || r.TimedOut }

const noWrites = ". Commands cannot write to files until some are deleted."

const networkOffNote = notePrefix + "The network is off in this sandbox (network: off), so nothing can be downloaded or looked up."

// The kernel counts failed connections only for a whole sandbox, and failed writes not at all.
// These are the words of C libraries and language runtimes, by which a command's own output shows that it was affected.
var (
	networkErrors = regexp.MustCompile(`(?i)network is unreachable|temporary failure (in name resolution|resolving)|could(n't| not) resolve|EAI_AGAIN|ENETUNREACH|UnknownHostException`)
	spaceErrors   = regexp.MustCompile(`(?i)no space left on device|disk quota exceeded|ENOSPC|EDQUOT`)
)

// ExplainOutput adds the notes that follow from a result's collected output.
func (s *Session) ExplainOutput(r *box.Result) {
	shows := func(words *regexp.Regexp) bool {
		const window = 4096 // an error is near the end
		end := func(text string) string { return text[max(0, len(text)-window):] }
		return words.MatchString(end(r.Stderr)) || failed(r) && words.MatchString(end(r.Stdout))
	}
	if r.NoRoute && (r.Shared || !failed(r)) && shows(networkErrors) {
		r.Notes = append(r.Notes, networkOffNote)
	}
	if shows(spaceErrors) {
		if limit := s.Sandbox().StorageLimit(); limit != "" {
			r.Notes = append(r.Notes, notePrefix+"Out of space: "+limit+".")
		}
	}
}

// ExplainReplacement tells the first command of a sandbox that its session had another. evicted may be "".
func (s *Session) ExplainReplacement(r *box.Result, evicted box.Resource) {
	why := ""
	if evicted != "" {
		why = ", to free its files: " + evicted.Shortage()
	}
	kept := "Files in " + s.Spec.Workspace.MountPath + " are kept."
	if !s.Spec.HasHostWorkspace() {
		kept = "So are the files in " + s.Spec.Workspace.MountPath + "."
	}
	r.Notes = append(r.Notes, notePrefix+"The sandbox was replaced after the last command"+why+
		". Files in /tmp and HOME, and background processes, are gone. "+kept)
}
