package runtime

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/statedir"
	"langbox/runtime/admission"
	"langbox/runtime/managed"
)

// What a daemon leaves to its heir, in the folder of its run. Each file is replaced whole.
// None is synced: a crash of the machine ends the sandboxes too.
const (
	clientPrefix = "client-"     // a folder, with:
	clientFile   = "client.json" // the principal
	fencePrefix  = "ws-"         // a file for each of its workspaces

	sessionFile = "session.json" // in a sandbox's folder

	// recordVersion rises with any change that an older daemon would misread. New fields need none.
	recordVersion = 1
)

type versioned struct {
	Version int `json:"version"`
}

func (v versioned) check() error {
	return onlyIf(v.Version != recordVersion, fmt.Errorf("its version is %d, and this langbox reads %d", v.Version, recordVersion))
}

func readRecord[T interface{ check() error }](path string) (record T, err error) {
	if err = statedir.ReadJSON(path, &record); err == nil {
		err = record.check()
	}
	return record, err
}

type clientRecord struct {
	versioned
	UID      int             `json:"uid"`
	GID      int             `json:"gid"`
	Sections config.Sections `json:"config"`
	Managed  bool            `json:"managed"` // which the sections may no longer say
	Note     json.RawMessage `json:"note"`
}

type fenceRecord struct {
	versioned
	Instance   string `json:"instance"`
	Workspace  string `json:"workspace"`
	Generation int    `json:"generation"`
	admission.Record
}

type sessionRecord struct {
	versioned
	Client     string          `json:"client"`
	Namespace  string          `json:"namespace"`
	Generation int             `json:"generation"`
	ID         string          `json:"id"`
	Engine     string          `json:"engine"`
	Created    time.Time       `json:"created"`
	Spec       specRecord      `json:"spec"`
	Room       room            `json:"room"`
	Processes  []processRecord `json:"processes"`
}

type specRecord struct {
	Image        string        `json:"image"`
	Network      box.Network   `json:"network"`
	Mounts       []mountRecord `json:"mounts"` // the workspace first
	Limits       limitsRecord  `json:"limits"`
	ReadOnlyRoot bool          `json:"read_only_root"`
	Persistent   bool          `json:"persistent"`
	QuotaMB      int           `json:"quota_mb"`
	IdleTTLSec   int           `json:"idle_ttl_sec"`
}

type mountRecord struct {
	HostPath  string   `json:"host_path"`
	MountPath string   `json:"mount_path"`
	Mode      box.Mode `json:"mode"`
}

type limitsRecord struct {
	CPUs     float64 `json:"cpus"`
	MemoryMB int     `json:"memory_mb"`
	PIDs     int     `json:"pids"`
}

type processRecord struct {
	ID      string        `json:"id"`
	Handle  string        `json:"handle"`
	Command string        `json:"command"`
	Args    []string      `json:"args"`
	Dir     string        `json:"dir"`
	EnvKeys []string      `json:"env_keys"`
	Budget  limitsRecord  `json:"budget"`
	State   managed.State `json:"state"`
}

func recordSpec(s *box.Spec) specRecord {
	r := specRecord{s.Image, s.Network, []mountRecord{mountRecord(s.Workspace)}, limitsRecord(s.Limits), s.ReadOnlyRoot, s.Persistent, s.WorkspaceQuotaMB, s.IdleTTLSec}
	for _, m := range s.ExtraMounts {
		r.Mounts = append(r.Mounts, mountRecord(m))
	}
	return r
}

func (r *specRecord) spec(family box.Family) (box.Spec, error) {
	if len(r.Mounts) == 0 {
		return box.Spec{}, errors.New("it has no workspace")
	}
	s := box.Spec{
		Backend: family, Image: r.Image, Network: r.Network, Workspace: box.Mount(r.Mounts[0]), Limits: box.Limits(r.Limits),
		ReadOnlyRoot: r.ReadOnlyRoot, Persistent: r.Persistent, WorkspaceQuotaMB: r.QuotaMB, IdleTTLSec: r.IdleTTLSec,
	}
	for _, m := range r.Mounts[1:] {
		s.ExtraMounts = append(s.ExtraMounts, box.Mount(m))
	}
	return s, s.Validate()
}

// Bequeath makes the principal's later sessions outlive this daemon. The note is
// for the next daemon to know the principal by, and replaces any earlier one.
func (p *Principal) Bequeath(note any) {
	text, err := json.Marshal(note)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil && p.estate == "" {
		dir := filepath.Join(p.runtime.State.Dir, clientPrefix+rand.Text())
		if err = os.Mkdir(dir, 0o700); err == nil {
			p.estate = dir
		}
	}
	p.note = text
	p.noteFailure(err)
	p.save()
}

func (p *Principal) noteFailure(err error) {
	if err != nil {
		p.runtime.Log.Warn("a record was not written, so a restart may end sessions", "error", err)
	}
}

// save is called with the lock held, as is that of a workspace.
func (p *Principal) save() {
	if user := p.identity.User; p.estate != "" {
		p.write(filepath.Join(p.estate, clientFile), clientRecord{versioned{recordVersion}, user.UID, user.GID, p.sections, bool(p.config.Admission.Required), p.note})
	}
}

func (w *Workspace) save() {
	if p, scope := w.principal, w.scope; p.estate != "" {
		p.write(filepath.Join(p.estate, scope.Namespace()), fenceRecord{versioned{recordVersion}, scope.Instance, scope.Workspace, scope.Generation, w.record})
	}
}

// write never leaves a record that is out of date: with none, the next daemon ends the sessions that hang on it.
func (p *Principal) write(path string, record any) {
	p.noteFailure(p.runtime.State.Record(path, record))
}

// save is called without the lock.
func (s *session) save() {
	if s.estate == "" {
		return
	}
	s.saving.Lock()
	defer s.saving.Unlock()
	w, path := s.workspace, filepath.Join(s.dir, sessionFile)
	if s.ctx.Err() != nil && !s.isSuspended() {
		w.principal.runtime.State.Forget(path)
		return
	}
	record := sessionRecord{
		versioned: versioned{recordVersion}, Client: filepath.Base(s.estate), Namespace: w.scope.Namespace(), Generation: w.scope.Generation,
		ID: s.id, Engine: s.backend.Engine(), Created: s.created, Spec: recordSpec(&s.spec), Room: s.room,
	}
	w.principal.mu.Lock()
	for _, id := range slices.Sorted(maps.Keys(s.processes)) { // so that an unchanged record has the same text
		r := s.processes[id]
		f := r.fixed
		record.Processes = append(record.Processes, processRecord{f.ID, r.handle, f.Command, f.Args, f.Dir, f.EnvKeys, limitsRecord(r.budget), r.process.State()})
	}
	w.principal.mu.Unlock()
	w.principal.write(path, record)
}
