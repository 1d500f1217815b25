package statedir

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"sync"
	"time"
)

const retryInterval = 250 * time.Millisecond

// A backlog holds the records that could not be written, for example on a full disk, and retries them.
type backlog struct {
	mu      sync.Mutex
	records map[string]json.RawMessage // guarded by mu; by path
}

// Record is [WriteJSON] for a file that must never be out of date.
// If the write fails, Record removes the old file, and retries in the background until the run ends.
func (r *Run) Record(path string, value any) error {
	r.unwritten.drop(path)
	if WriteJSON(path, value, false) == nil {
		return nil
	}

	content, err := json.Marshal(value)
	if old, readErr := os.ReadFile(path); readErr == nil && bytes.Equal(old, content) {
		return nil
	}
	_ = os.Remove(path) // removing the old file also frees space for the retry
	if err != nil {
		return err
	}
	if err = WriteJSON(path, value, false); err != nil {
		r.unwritten.add(path, content)
	}
	return err
}

// Forget removes a file that [Run.Record] wrote, and cancels any retry.
func (r *Run) Forget(path string) {
	r.unwritten.drop(path)
	_ = os.Remove(path) // on failure, the file is removed with its directory later
}

func (b *backlog) drop(path string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.records, path)
}

func (b *backlog) add(path string, content json.RawMessage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.records == nil {
		b.records = map[string]json.RawMessage{}
		time.AfterFunc(retryInterval, func() { b.retry(true) })
	}
	b.records[path] = content
}

func (b *backlog) retry(again bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.records, func(path string, content json.RawMessage) bool {
		err := WriteJSON(path, content, false)
		return err == nil || errors.Is(err, fs.ErrNotExist)
	})
	if again && len(b.records) > 0 {
		time.AfterFunc(retryInterval, func() { b.retry(true) })
	} else {
		b.records = nil
	}
}
