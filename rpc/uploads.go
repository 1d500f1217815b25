package rpc

import (
	"context"
	"encoding/base64"
	"io"
	"os"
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

// A chunk is a checked part of an upload.
type chunk struct {
	key           uploadKey
	index, amount int
	data          []byte
}

func isFileKey(key string) bool {
	const punctuation = "._-"
	return key != "" && len(key) <= maxFileKey && !strings.Contains(key, "..") && !strings.ContainsAny(key[:1], punctuation) &&
		strings.Trim(key, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"+punctuation) == ""
}

func (r *chunkRequest) chunk(owner wire.Context, maxSize int) (chunk, error) {
	switch {
	case !isFileKey(r.Key):
		return chunk{}, box.ErrInvalid.Errorf("file_key must be 1 to %d ASCII letters, digits, . - or _, start with a letter or digit, and have no ..", maxFileKey)
	case r.Index == nil || *r.Index < 0 || *r.Index >= r.Amount:
		return chunk{}, box.ErrInvalid.Errorf("chunk_index must be 0 or more, and below chunk_amount")
	case r.Base64 != nil && len(*r.Base64) <= base64.StdEncoding.EncodedLen(maxSize):
		if data, err := base64.StdEncoding.DecodeString(*r.Base64); err == nil && len(data) <= maxSize {
			return chunk{uploadKey{owner, r.Key}, int(*r.Index), int(r.Amount), data}, nil
		}
	}
	return chunk{}, box.ErrInvalid.Errorf("chunk_base64 must be padded base64 of at most %d bytes", maxSize)
}

func (c *connection) chunkSize() int {
	if c.largeChunks.Load() {
		return largeChunk
	}
	return smallChunk
}

// A sizeLimit is the maximum size of an upload, and the name of that limit for error messages.
type sizeLimit struct {
	bytes int64
	name  string
}

func (c call) fileChunk(ctx context.Context, in *chunkRequest) (none, error) {
	part, err := in.chunk(c.context, c.chunkSize())
	limit := sizeLimit{int64(c.principal.Config().Limits.MaxRPCFileBytes), "limits.max_rpc_file_bytes"}
	if err == nil && c.hasContext() && checkTransferKey(in.Key) == nil {
		if limit.bytes < artifacts.MaxArchiveBytes {
			// The upload may be an artifact. That is known only when an action uses the upload.
			limit = sizeLimit{artifacts.MaxArchiveBytes, "the fixed limit on an artifact's zip"}
		}
		err = c.authorize(ctx, accessGrant)
	}
	if err != nil {
		return none{}, err
	}
	return none{}, c.uploads.add(part, limit, c.principal.TempFile)
}

// takeUpload is for the zip of a skill, which LangBot 4.10 sends with no context.
func (c call) takeUpload(name string) (*upload, error) {
	if u, err := c.uploads.take(uploadKey{c.context, name}); err == nil {
		return u, nil
	}
	return c.uploads.take(uploadKey{name: name})
}

// add appends a chunk. If that fails, add discards the whole upload.
func (u *uploads) add(c chunk, limit sizeLimit, create func() (*os.File, error)) (err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	defer func() {
		if err != nil {
			u.dropLocked(c.key)
		}
	}()
	cost := int64(len(c.data))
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
	case to.size+int64(len(c.data)) > limit.bytes:
		return box.ErrInvalid.Errorf("the file exceeds %d bytes (%s)", limit.bytes, limit.name)
	case held > maxConnectionBytes || !uploadSpace.TryAcquire(cost):
		return box.ErrCapacity.Errorf("uploads are limited to %d bytes for each connection, and %d bytes in total", maxConnectionBytes, maxDaemonBytes)
	}
	to.size, to.charged, to.have = to.size+int64(len(c.data)), to.charged+cost, to.have+1
	to.expiry.Reset(uploadTTL)
	_, err = to.file.Write(c.data)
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
	u.byKey[c.key] = &upload{file: file, want: c.amount, expiry: time.AfterFunc(uploadTTL, func() { u.discard(c.key) })}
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
