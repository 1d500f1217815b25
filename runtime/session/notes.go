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
	add := func(format string, args ...any) { notes = append(notes, notePrefix+fmt.Sprintf(format, args...)) }
	switch hit := r.Usage.LimitHit; {
	case hit == box.Memory:
		add("Out of memory: a process was killed for exceeding the limit of %d MB (memory_mb).", limits.MemoryMB)
	case hit == box.PIDs && r.Code != 0:
		add("The limit of %d processes and threads (pids_limit) was reached.", limits.PIDs)
	case hit == box.CeilingMemory || hit == box.MachineMemory:
		add("Out of memory: a process was killed because %s. This session's own limit was not the cause. "+
			"Use less memory, or try again later.", hit.Shortage())
	case hit == box.CeilingPIDs && r.Code != 0:
		add("A process could not be started because %s. Try again later.", hit.Shortage())
	case hit == box.MachineDisk:
		add("Out of space: the command was killed because %s. Delete the large files that it has written.", hit.Shortage())
	}

	if r.DiskFull {
		add(noWrites, box.MachineDisk.Shortage())
	} else if overQuota != nil {
		add(noWrites, overQuota)
	}
	if r.BackgroundKill != "" {
		add("Background processes were killed because %s.", r.BackgroundKill.Shortage())
	}
	for _, refusal := range r.Refused {
		add("Network access refused: %s.", refusal)
	}
	if r.NoRoute && failed(r) && !r.Shared {
		add(networkOffNote)
	}
	return notes
}

func failed(r *box.Result) bool { return r.Code != 0 || r.TimedOut }

const noWrites = "Out of space: %s. Commands cannot write to files until some are deleted."

const networkOffNote = "The network is off in this sandbox (network: off), " +
	"so nothing can be downloaded or looked up. The operator can set box.local.profile to network_basic in LangBot, " +
	"or allow only pip and npm with packages.offline in langbox's config.yaml."

// The kernel counts failed connections only for a whole sandbox, and failed writes not at all.
// These are the words of C libraries and language runtimes, by which a command's own output shows that it was affected.
var (
	networkErrors = regexp.MustCompile(`(?i)network is unreachable|temporary failure (in name resolution|resolving)|` +
		`could(n't| not) resolve|EAI_AGAIN|ENETUNREACH|UnknownHostException`)
	spaceErrors = regexp.MustCompile(`(?i)no space left on device|disk quota exceeded|ENOSPC|EDQUOT`)
)

// ExplainOutput adds the notes that follow from a result's collected output.
func (s *Session) ExplainOutput(r *box.Result) {
	shows := func(words *regexp.Regexp) bool {
		const window = 4096 // an error is near the end
		end := func(text string) string { return text[max(0, len(text)-window):] }
		return words.MatchString(end(r.Stderr)) || failed(r) && words.MatchString(end(r.Stdout))
	}
	if r.NoRoute && (r.Shared || !failed(r)) && shows(networkErrors) {
		r.Notes = append(r.Notes, notePrefix+networkOffNote)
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
		". Files in "+s.Sandbox().ScratchPlaces()+", and background processes, are gone. "+kept)
}
