// Package store writes the records from which the next daemon takes over clients and sessions, and reads them back.
// Each file is replaced whole. None is synced, because a crash of the machine ends the sandboxes too.
package store

import (
	"crypto/rand"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"langbox/internal/statedir"
)

// The names in the directory of a run.
const (
	clientPrefix = "client-"     // a directory, with:
	clientFile   = "client.json" // the principal
	fencePrefix  = "ws-"         // a file for each of its workspaces

	sessionFile = "session.json" // in a sandbox's directory
)

// A Store holds the records of one client. A nil Store writes nothing.
// A record that cannot be written is logged and removed, so the next daemon never reads one that is out of date.
type Store struct {
	run *statedir.Run
	dir string
	log *slog.Logger

	mu sync.Mutex // keeps an older client or fence record from replacing a newer one
}

// Create makes the store of a new client, or logs why it cannot and returns nil.
func Create(run *statedir.Run, log *slog.Logger) *Store {
	s := &Store{run: run, dir: filepath.Join(run.Dir, clientPrefix+rand.Text()), log: log}
	if s.failed(os.Mkdir(s.dir, 0o700)) {
		return nil
	}
	return s
}

func (s *Store) failed(err error) bool {
	if err != nil {
		s.log.Warn("a record was not written, so a restart may end sessions", "error", err)
	}
	return err != nil
}

// SaveClient writes what current returns. The caller holds no lock.
func (s *Store) SaveClient(current func() Client) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	record := current()
	record.Version = version
	s.failed(s.run.Record(filepath.Join(s.dir, clientFile), record))
}

// SaveFence is [Store.SaveClient] for the workspace with that namespace.
func (s *Store) SaveFence(namespace string, current func() Fence) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	record := current()
	record.Version = version
	s.failed(s.run.Record(filepath.Join(s.dir, namespace), record))
}

// SaveSession writes a record into the directory of its sandbox. The caller keeps the calls for one session in order.
func (s *Store) SaveSession(sandboxDir string, record Session) {
	record.Version, record.Client = version, filepath.Base(s.dir)
	s.failed(s.run.Record(filepath.Join(sandboxDir, sessionFile), record))
}

// RemoveSession removes what [Store.SaveSession] wrote.
func (s *Store) RemoveSession(sandboxDir string) {
	s.run.Forget(filepath.Join(sandboxDir, sessionFile))
}

// Remove removes the client's records.
func (s *Store) Remove() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = statedir.Remove(s.dir) // what stays is removed with the run's directory
}

// Saved is what an earlier daemon stored of one client.
type Saved struct {
	Client
	Sessions map[string]Session // by the sandbox's directory

	dir string
}

// Load reads the clients of the inherited runs. It logs and skips a damaged record.
func Load(run *statedir.Run, log *slog.Logger) (clients []*Saved) {
	byName := map[string]*Saved{}
	var sandboxes []string
	for _, inherited := range run.Inherited {
		entries, err := os.ReadDir(inherited)
		damaged(log, inherited, err)
		for _, entry := range entries {
			dir := filepath.Join(inherited, entry.Name())
			if !strings.HasPrefix(entry.Name(), clientPrefix) {
				sandboxes = append(sandboxes, dir)
			} else if client, err := read[Client](filepath.Join(dir, clientFile)); !damaged(log, dir, err) {
				byName[entry.Name()] = &Saved{Client: client, Sessions: map[string]Session{}, dir: dir}
				clients = append(clients, byName[entry.Name()])
			}
		}
	}
	for _, dir := range sandboxes {
		path := filepath.Join(dir, sessionFile)
		if _, err := os.Lstat(path); err != nil {
			continue // it is not a sandbox, or its sandbox was starting or stopping
		}
		if session, err := read[Session](path); !damaged(log, path, err) && byName[session.Client] != nil {
			byName[session.Client].Sessions[dir] = session
		}
	}
	return clients
}

// Open moves a saved client's records into this run, and returns its store and fences.
func (saved *Saved) Open(run *statedir.Run, log *slog.Logger) (s *Store, fences []Fence) {
	s = &Store{run: run, dir: filepath.Join(run.Dir, filepath.Base(saved.dir)), log: log}
	if os.Rename(saved.dir, s.dir) != nil {
		// On a full disk this run has no directory yet. The next daemon also finds the records where they are.
		s.dir = saved.dir
		run.Keep(s.dir)
	}
	entries, err := os.ReadDir(s.dir)
	damaged(log, s.dir, err)
	for _, entry := range entries {
		path := filepath.Join(s.dir, entry.Name())
		if !strings.HasPrefix(entry.Name(), fencePrefix) || filepath.Ext(path) != "" {
			continue
		}
		if fence, err := read[Fence](path); !damaged(log, path, err) {
			fences = append(fences, fence)
		}
	}
	return s, fences
}

func damaged(log *slog.Logger, path string, err error) bool {
	if err != nil {
		log.Warn("a record cannot be read, so the sessions that depend on it are ended", "path", path, "error", err)
	}
	return err != nil
}
