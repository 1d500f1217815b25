package rpc

import (
	"cmp"
	"context"
	"encoding/base64"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime/files/artifacts"
)

const actionChunk = "__file_chunk"

// Limits on uploads. The limit for one file is limits.max_rpc_file_bytes, or artifacts.MaxArchiveBytes.
const (
	smallChunk         = 16 << 10
	largeChunk         = 256 << 10
	maxFileKey         = 255
	maxUploads         = 128       // for each connection
	maxConnectionBytes = 256 << 20 // for each connection
	maxDaemonBytes     = 1 << 30   // for all connections together
	uploadCost         = 512 << 10 // added to the size of each upload, which also limits open descriptors
	uploadTTL          = 10 * time.Minute
)

// uploadSpace is global, because all uploads share the disk of the state directory.
var uploadSpace = semaphore.NewWeighted(maxDaemonBytes)

// An upload is a file that arrives in chunks, and then waits for the action that names it.
type upload struct {
	file          *os.File
	size, charged int64
	have, want    int // chunks
	expiry        *time.Timer
}

func (u *upload) reader() *io.SectionReader { return io.NewSectionReader(u.file, 0, u.size) }

func (u *upload) close() {
	u.expiry.Stop()
	_ = u.file.Close() // The content is no longer needed.
	uploadSpace.Release(u.charged)
}

// An uploadKey names an upload. An upload that was sent with a context belongs to that context.
type uploadKey struct {
	owner wire.Context
	name  string
}

func (c call) uploadKey(name string) uploadKey {
	return uploadKey{*cmp.Or(c.Context, &wire.Context{}), name}
}

// uploads holds the uploads of one connection.
type uploads struct {
	mu    sync.Mutex
	byKey map[uploadKey]*upload // guarded by mu
}

type chunkRequest struct {
	Key    string     `json:"file_key"`
	Base64 *string    `json:"chunk_base64"`
	Index  *loose.Int `json:"chunk_index"`
	Amount loose.Int  `json:"chunk_amount"`
}

var fileKeyForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

func (r *chunkRequest) decode(maxSize int) ([]byte, error) {
	switch {
	case len(r.Key) > maxFileKey || !fileKeyForm.MatchString(r.Key) || strings.Contains(r.Key, ".."):
		return nil, box.ErrInvalid.Errorf("file_key must be 1 to %d ASCII letters, digits, . - or _, "+
			"start with a letter or digit, and have no ..", maxFileKey)
	case r.Index == nil || *r.Index < 0 || *r.Index >= r.Amount:
		return nil, box.ErrInvalid.Errorf("chunk_index must be 0 or more, and below chunk_amount")
	case r.Base64 != nil && len(*r.Base64) <= base64.StdEncoding.EncodedLen(maxSize):
		if data, err := base64.StdEncoding.DecodeString(*r.Base64); err == nil && len(data) <= maxSize {
			return data, nil
		}
	}
	return nil, box.ErrInvalid.Errorf("chunk_base64 must be padded base64 of at most %d bytes", maxSize)
}

func (c *connection) chunkSize() int {
	if c.largeChunks.Load() {
		return largeChunk
	}
	return smallChunk
}

// A chunk is a checked part of an upload.
type chunk struct {
	key           uploadKey
	index, amount int
	data          []byte
	limit         int64  // on the size of the upload
	limitName     string // for error messages
}

func (c call) fileChunk(ctx context.Context, in *chunkRequest) (any, error) {
	data, err := in.decode(c.chunkSize())
	if err != nil {
		return nil, err
	}
	part := chunk{
		key: c.uploadKey(in.Key), index: int(*in.Index), amount: int(in.Amount), data: data,
		limit: int64(c.principal.Config().Limits.MaxRPCFileBytes), limitName: "limits.max_rpc_file_bytes",
	}
	if c.Context != nil && checkTransferKey(in.Key) == nil {
		if err := c.admit(ctx, admitted); err != nil {
			return nil, err
		}
		if part.limit < artifacts.MaxArchiveBytes {
			// The upload may be an artifact. That is known only when an action uses the upload.
			part.limit, part.limitName = artifacts.MaxArchiveBytes, "the fixed limit on an artifact's zip"
		}
	}
	if err := c.uploads.add(part, c.principal.TempFile); err != nil {
		c.uploads.discard(part.key)
		return nil, err
	}
	return none{}, nil
}

// add appends a chunk. The first chunk replaces an upload with the same key.
func (u *uploads) add(c chunk, create func() (*os.File, error)) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	size := int64(len(c.data))
	cost := size
	if c.index == 0 {
		if err := u.beginLocked(c, create); err != nil {
			return err
		}
		cost += uploadCost
	}
	held := cost
	for _, other := range u.byKey {
		held += other.charged
	}

	to := u.byKey[c.key]
	switch {
	case to == nil || c.index != to.have || c.amount != to.want:
		return box.ErrInvalid.Errorf("chunk %d of %d is out of order; send the file again from chunk 0", c.index, c.amount)
	case to.size+size > c.limit:
		return box.ErrInvalid.Errorf("the file exceeds %d bytes (%s)", c.limit, c.limitName)
	case held > maxConnectionBytes || !uploadSpace.TryAcquire(cost):
		return box.ErrCapacity.Errorf("uploads are limited to %d bytes for each connection, and %d bytes in total",
			maxConnectionBytes, maxDaemonBytes)
	}
	to.size, to.charged, to.have = to.size+size, to.charged+cost, to.have+1
	to.expiry.Reset(uploadTTL)
	_, err := to.file.Write(c.data)
	return err
}

func (u *uploads) beginLocked(c chunk, create func() (*os.File, error)) error {
	u.dropLocked(c.key)
	if len(u.byKey) == maxUploads {
		return box.ErrCapacity.Errorf("%d uploads are waiting on this connection already", maxUploads)
	}
	file, err := create()
	if err != nil {
		return err
	}
	if u.byKey == nil {
		u.byKey = map[uploadKey]*upload{}
	}
	// Uploads expire, because LangBot keeps one connection for months and may abandon a file without a message.
	key := c.key // The timer must not keep the chunk's data.
	u.byKey[key] = &upload{file: file, want: c.amount, expiry: time.AfterFunc(uploadTTL, func() { u.discard(key) })}
	return nil
}

// take removes a complete upload and returns it. The caller must close it. An incomplete upload is discarded.
func (u *uploads) take(key uploadKey) (*upload, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	taken := u.byKey[key]
	if taken == nil {
		return nil, box.ErrInvalid.Errorf("file_key %.80q names no upload on this connection", key.name)
	}
	if taken.have < taken.want {
		u.dropLocked(key)
		return nil, box.ErrInvalid.Errorf("only %d of the upload's %d chunks have arrived", taken.have, taken.want)
	}
	delete(u.byKey, key)
	return taken, nil
}

func (u *uploads) discard(key uploadKey) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.dropLocked(key)
}

func (u *uploads) dropLocked(key uploadKey) {
	if dropped := u.byKey[key]; dropped != nil {
		dropped.close()
		delete(u.byKey, key)
	}
}

func (u *uploads) dropAll() {
	u.mu.Lock()
	defer u.mu.Unlock()
	for key := range u.byKey {
		u.dropLocked(key)
	}
}
