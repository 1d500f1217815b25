package rpc

import (
	"cmp"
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

var fileActions = map[string]action{
	"box_upload_file":          admitted(call.uploadFile),
	"box_download_file":        admitted(call.downloadFile),
	"box_cleanup_run_files":    admitted(call.cleanUpRun),
	"box_prepare_artifact":     admitted(call.prepareArtifact),
	"box_delete_file_transfer": host(call.deleteTransfer), // An old generation may still delete its uploads.
}

// chunkPatience is how long LangBot has to answer each chunk.
const chunkTimeout = 30 * time.Second

type sessionRef struct {
	SessionID  loose.String `json:"session_id"`
	Generation loose.String `json:"expected_session_generation"`
}

func (r sessionRef) ref() runtime.SessionRef {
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
func (c call) receive(key string, size, limit int64, hash string) (*upload, error) {
	if err := checkTransferKey(key); err != nil {
		return nil, err
	}
	u, err := c.uploads.take(uploadKey{c.context, key})
	if err != nil {
		return nil, err
	}
	sum := sha256.New()
	if u.size > limit {
		err = box.ErrInvalid.Errorf("the file exceeds the limit of %d bytes", limit)
	} else if _, err = io.Copy(sum, u.reader()); err == nil && (u.size != size || hex.EncodeToString(sum.Sum(nil)) != hash) {
		err = box.ErrInvalid.Errorf("the upload does not have the size and SHA-256 that the request names")
	}
	if err != nil {
		u.close()
		return nil, err
	}
	return u, nil
}

type uploadRequest struct {
	sessionRef
	transferInfo
}

func (c call) uploadFile(ctx context.Context, in *uploadRequest) (*transferInfo, error) {
	u, err := c.receive(in.Key, int64(in.Size), int64(c.principal.Config().Limits.MaxRPCFileBytes), in.SHA256)
	if err != nil {
		return nil, err
	}
	defer u.close()
	return &transferInfo{Path: in.Path, Size: in.Size, SHA256: in.SHA256}, c.workspace.Upload(ctx, in.ref(), in.Path, u.reader())
}

type downloadRequest struct {
	sessionRef
	Key     string     `json:"file_key"`
	Path    string     `json:"path"`
	Archive loose.Bool `json:"directory_archive"`
}

func (c call) downloadFile(ctx context.Context, in *downloadRequest) (*transferInfo, error) {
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
		err := c.peer.Call(callCtx, actionChunk, &c.context, outgoingChunk{key, length, data, index, amount, len(data)}, nil)
		cancel()
		if err != nil {
			return fmt.Errorf("send chunk %d of %d: %w", index, amount, err)
		}
	}
	return nil
}

type transferRequest struct {
	Key string `json:"file_key"`
}

func (c call) deleteTransfer(_ context.Context, in *transferRequest) (none, error) {
	if !c.hasContext() {
		return none{}, box.ErrForbidden.Errorf("box_delete_file_transfer needs a workspace context")
	}
	c.uploads.discard(uploadKey{c.context, in.Key})
	return none{}, nil
}

type cleanUpRequest struct {
	sessionRef
	Run string `json:"io_scope"`
}

type cleanUpReply struct {
	Cleaned bool `json:"cleaned"`
}

func (c call) cleanUpRun(ctx context.Context, in *cleanUpRequest) (cleanUpReply, error) {
	cleaned, err := c.workspace.CleanUpRun(ctx, in.ref(), in.Run)
	return cleanUpReply{cleaned}, err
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

func (c call) prepareArtifact(ctx context.Context, in *prepareRequest) (*prepareReply, error) {
	d := in.Descriptor
	defer c.uploads.discard(uploadKey{c.context, in.Key})
	manifest, err := artifacts.ParseManifest(d.Manifest, d.Digest)
	if err := cmp.Or(d.Digest.Validate(), err, box.CheckRange("archive_size", int(d.Size), 0, artifacts.MaxArchiveBytes)); err != nil {
		return nil, err
	}
	if in.Key == "" {
		return &prepareReply{c.workspace.HasArtifact(d.Digest), d.Digest, d.Digest.MountPath()}, nil
	}
	archive, err := c.receive(in.Key, int64(d.Size), artifacts.MaxArchiveBytes, d.SHA256)
	if err != nil {
		return nil, err
	}
	defer archive.close()
	return &prepareReply{true, d.Digest, d.Digest.MountPath()}, c.workspace.PrepareArtifact(ctx, manifest, archive.reader())
}
