package rpc

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/files/artifacts"
)

// chunkTimeout is how long LangBot has to answer each chunk.
const chunkTimeout = 30 * time.Second

// A fileRequest is the data of the actions on a session's files. Each action reads only some of the fields.
type fileRequest struct {
	SessionID  loose.String `json:"session_id"`
	Generation loose.String `json:"expected_session_generation"`
	Archive    loose.Bool   `json:"directory_archive"`
	Run        string       `json:"io_scope"`
	transferInfo
}

func (r *fileRequest) ref() runtime.SessionRef {
	return runtime.SessionRef{ID: string(r.SessionID), Generation: string(r.Generation)}
}

func checkTransferKey(key string) error {
	if digits, ok := strings.CutPrefix(key, "ft1_"); !ok || !box.IsSHA256(digits) {
		return box.ErrInvalid.Errorf("file_key must be ft1_ and 64 lower-case hex digits")
	}
	return nil
}

// A transferInfo describes a transferred file.
type transferInfo struct {
	Key    string    `json:"file_key,omitempty"`
	Path   string    `json:"path"`
	Size   loose.Int `json:"size"`
	SHA256 string    `json:"sha256"`
}

// receive takes an upload of the caller's workspace, and checks its size and hash. The caller must close the upload.
func (c call) receive(key string, size, limit loose.Int, hash string) (*upload, error) {
	if err := checkTransferKey(key); err != nil {
		return nil, err
	}
	u, err := c.uploads.take(c.uploadKey(key))
	if err != nil {
		return nil, err
	}
	sum := sha256.New()
	switch _, err = io.Copy(sum, u.reader()); {
	case err != nil:
	case u.size > int64(limit):
		err = box.ErrInvalid.Errorf("the file exceeds the limit of %d bytes", limit)
	case u.size != int64(size) || hex.EncodeToString(sum.Sum(nil)) != hash:
		err = box.ErrInvalid.Errorf("the upload does not have the size and SHA-256 that the request names")
	default:
		return u, nil
	}
	u.close()
	return nil, err
}

func (c call) uploadFile(ctx context.Context, in *fileRequest) (any, error) {
	u, err := c.receive(in.Key, in.Size, c.principal.Config().Limits.MaxRPCFileBytes, in.SHA256)
	if err != nil {
		return nil, err
	}
	defer u.close()
	in.Key = ""
	return in.transferInfo, c.workspace.Upload(ctx, in.ref(), in.Path, u.reader())
}

func (c call) downloadFile(ctx context.Context, in *fileRequest) (any, error) {
	if err := checkTransferKey(in.Key); err != nil {
		return nil, err
	}
	open := c.workspace.Download
	if in.Archive {
		open = c.workspace.DownloadDir
	}
	file, err := open(ctx, in.ref(), in.Path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	sum := sha256.New()
	err = c.send(ctx, in.Key, io.TeeReader(io.NewSectionReader(file, 0, file.Size), sum), file.Size)
	return &transferInfo{in.Key, in.Path, loose.Int(file.Size), hex.EncodeToString(sum.Sum(nil))}, err
}

type outgoingChunk struct {
	Key    string `json:"file_key"`
	Length int64  `json:"file_length"`
	Data   []byte `json:"chunk_base64"`
	Index  int64  `json:"chunk_index"`
	Amount int64  `json:"chunk_amount"`
	Size   int    `json:"chunk_size"`
}

// send calls LangBot once for each chunk, in order. An empty file is one empty chunk.
func (c call) send(ctx context.Context, key string, content io.Reader, length int64) error {
	size := int64(c.chunkSize())
	buffer, amount := make([]byte, size), max(1, (length+size-1)/size)
	for index := range amount {
		data := buffer[:min(size, length-index*size)]
		if _, err := io.ReadFull(content, data); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return box.ErrInvalid.Errorf("the file shrank while it was being read")
		} else if err != nil {
			return fmt.Errorf("read the file: %w", err)
		}
		callCtx, cancel := context.WithTimeout(ctx, chunkTimeout)
		part := outgoingChunk{key, length, data, index, amount, len(data)}
		err := c.peer.Call(callCtx, actionChunk, c.Context, part, nil)
		cancel()
		if err != nil {
			return fmt.Errorf("send chunk %d of %d: %w", index, amount, err)
		}
	}
	return nil
}

func (c call) deleteTransfer(_ context.Context, in *fileRequest) (any, error) {
	if _, err := c.scope(); err != nil {
		return nil, err
	}
	c.uploads.discard(c.uploadKey(in.Key))
	return none{}, nil
}

func (c call) cleanUpRun(ctx context.Context, in *fileRequest) (any, error) {
	cleaned, err := c.workspace.CleanUpRun(ctx, in.ref(), in.Run)
	return field("cleaned", cleaned), err
}

type prepareRequest struct {
	Key        string `json:"file_key"`
	Descriptor struct {
		Digest   box.Digest      `json:"content_digest"`
		Manifest json.RawMessage `json:"manifest"`
		Size     loose.Int       `json:"archive_size"`
		SHA256   string          `json:"archive_sha256"`
	} `json:"descriptor"`
}

type prepareReply struct {
	Ready     bool       `json:"ready"`
	Digest    box.Digest `json:"content_digest"`
	MountPath string     `json:"mount_path"`
}

func (c call) prepareArtifact(ctx context.Context, in *prepareRequest) (any, error) {
	d := in.Descriptor
	defer c.uploads.discard(c.uploadKey(in.Key))
	if err := d.Digest.Validate(); err != nil {
		return nil, err
	}
	manifest, err := artifacts.ParseManifest(d.Manifest, d.Digest)
	if err != nil {
		return nil, err
	}
	if err := box.CheckRange("archive_size", int(d.Size), 0, artifacts.MaxArchiveBytes); err != nil {
		return nil, err
	}

	if in.Key == "" {
		return &prepareReply{c.workspace.HasArtifact(d.Digest), d.Digest, d.Digest.MountPath()}, nil
	}
	archive, err := c.receive(in.Key, d.Size, artifacts.MaxArchiveBytes, d.SHA256)
	if err != nil {
		return nil, err
	}
	defer archive.close()
	err = c.workspace.PrepareArtifact(ctx, manifest, archive.reader())
	return &prepareReply{true, d.Digest, d.Digest.MountPath()}, err
}
