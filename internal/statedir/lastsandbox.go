package statedir

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
)

// The file last-sandboxes is a hash table of fixed size, so it never needs cleaning.
// A slot holds a hash of a session's name, and a sandbox's id. When two sessions collide, the later one takes the slot.
const (
	lastSandboxesName = "last-sandboxes"
	slots             = 1 << 16
	slotSize          = 32
	slotHashSize      = 16
)

// SwapSandbox records the sandbox in which a session runs its commands, and returns the one recorded before.
// The record only informs a note to the user, so on any failure the result is "".
func (r *Run) SwapSandbox(session, sandboxID string) (previous string) {
	file, err := os.OpenFile(filepath.Join(r.Root, lastSandboxesName), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return ""
	}
	defer file.Close()
	sum := sha256.Sum256([]byte(session))
	hash, offset := sum[:slotHashSize], int64(binary.BigEndian.Uint32(sum[slotHashSize:])%slots*slotSize)
	var slot [slotSize]byte
	if _, err := file.ReadAt(slot[:], offset); err == nil && bytes.HasPrefix(slot[:], hash) {
		previous = string(slot[slotHashSize:])
	}
	copy(slot[copy(slot[:], hash):], sandboxID)
	_, _ = file.WriteAt(slot[:], offset)
	return previous
}
