//go:build linux

package harness

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
)

// A Newest is a client that speaks as the newest LangBot does.
type Newest struct {
	*Daemon
	chunk int

	mu       sync.Mutex
	received map[string][]byte // guarded by mu; by file key
	LastSeq  json.RawMessage   // guarded by mu; of the latest box_exec
}

// StartNewest returns a client that has not sent box_init yet.
func StartNewest(t testing.TB, s Setting, stdio bool) *Newest {
	n := &Newest{received: map[string][]byte{}, chunk: 16 << 10}
	var transport wire.Transport
	if stdio {
		n.Daemon, transport = LaunchOnStdio(t, s)
	} else {
		n.Daemon = LaunchDaemon(t, s)
		transport = wire.WebSocket(n.Dial("/rpc/ws", http.Header{}))
	}
	n.Peer = &wire.Peer{Transport: SeqRecorder{transport, n}, Handle: n.takeChunk, Describe: error.Error, Log: slog.New(slog.DiscardHandler)}
	go func() { _ = n.Peer.Serve(context.Background()) }()
	return n
}

func LaunchOnStdio(t testing.TB, s Setting) (*Daemon, wire.Transport) {
	s.Env = append(slices.Clip(s.Env), "LANGBOT_BOX_TRUSTED_INSTANCE_UUID="+Instance)
	s.Prepare(t)
	d := &Daemon{TB: t, Setting: s, Process: s.Command("box", "-s", "--ws-control-port", "0")}
	d.Workspace = filepath.Join(s.Dir, "box/default/tenants", Scope.Namespace())
	log, err := os.Create(s.Dir + "/log")
	expect.NoError(t, err)
	defer log.Close()
	d.Process.Stderr = log
	in, err := d.Process.StdinPipe()
	expect.NoError(t, err)
	out, err := d.Process.StdoutPipe()
	expect.NoError(t, err)
	expect.NoError(t, d.Process.Start())
	t.Cleanup(d.Stop)
	return d, wire.Stdio(out, in)
}

// A SeqRecorder records the seq_id of each exec, which a cancellation must name.
type SeqRecorder struct {
	wire.Transport
	n *Newest
}

func (t SeqRecorder) Write(ctx context.Context, message []byte) error {
	var request struct {
		Seq    json.RawMessage `json:"seq_id"`
		Action string          `json:"action"`
	}
	if json.Unmarshal(message, &request) == nil && request.Action == "box_exec" {
		t.n.mu.Lock()
		t.n.LastSeq = request.Seq
		t.n.mu.Unlock()
	}
	return t.Transport.Write(ctx, message)
}

func (n *Newest) takeChunk(_ context.Context, r *wire.Request) (any, error) {
	var chunk struct {
		Key   string `json:"file_key"`
		Data  []byte `json:"chunk_base64"`
		Index int    `json:"chunk_index"`
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	err := json.Unmarshal(r.Data, &chunk)
	if err != nil || r.Action != "__file_chunk" || r.Context == nil || r.Context.Workspace != "w" || chunk.Data == nil || chunk.Index*n.chunk != len(n.received[chunk.Key]) {
		return nil, fmt.Errorf("unexpected request %.200s", r.Data)
	}
	n.received[chunk.Key] = append(n.received[chunk.Key], chunk.Data...)
	return Fields{}, nil
}

func (n *Newest) Init(mode string, more ...Fields) (reply Fields) {
	n.Helper()
	config := Fields{"enabled": true, "backend": n.Backend(), "file_transfer_mode": mode, "file_chunk_256k": true, "local": Fields{"host_root": n.Dir + "/box"}}
	for _, m := range more {
		maps.Copy(config, m)
	}
	n.Must("box_init", config, &reply)
	n.chunk = 256 << 10
	return reply
}

// Later returns the fields that the newest client adds to a spec.
func Later(more ...Fields) Fields {
	spec := Fields{"host_path": nil, "idle_ttl_sec": nil, "workspace_max_sessions": nil, "e2b_config": nil, "expected_session_generation": nil}
	for _, m := range more {
		maps.Copy(spec, m)
	}
	return spec
}

func DigestOf(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func NewKey() string { return "ft1_" + DigestOf([]byte(rand.Text())) }

func (n *Newest) Send(content []byte) (key string) {
	n.Helper()
	key, amount := NewKey(), max(1, (len(content)+n.chunk-1)/n.chunk)
	for i := range amount {
		chunk := append([]byte{}, content[i*n.chunk:min(len(content), (i+1)*n.chunk)]...)
		n.Must("__file_chunk", Fields{"file_key": key, "chunk_base64": chunk, "chunk_index": i, "chunk_amount": amount}, nil)
	}
	return key
}

func (n *Newest) Upload(path string, content []byte, more ...Fields) error {
	n.Helper()
	request := Fields{"session_id": "s", "path": path, "file_key": n.Send(content), "size": len(content), "sha256": DigestOf(content)}
	for _, m := range more {
		maps.Copy(request, m)
	}
	defer n.Must("box_delete_file_transfer", Fields{"file_key": request["file_key"]}, nil)
	return n.Call("box_upload_file", request, nil)
}

func (n *Newest) Download(path string, more ...Fields) ([]byte, error) {
	n.Helper()
	key := NewKey()
	request := Fields{"session_id": "s", "path": path, "file_key": key}
	for _, m := range more {
		maps.Copy(request, m)
	}
	var receipt Fields
	if err := n.Call("box_download_file", request, &receipt); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	content, arrived := n.received[key]
	expect.Equal(n, "whether a chunk came", arrived, true)
	expect.Equal(n, "the receipt", receipt, Fields{"file_key": key, "path": path, "size": float64(len(content)), "sha256": DigestOf(content)})
	return content, nil
}

// An Artifact is a skill with one script.
type Artifact struct {
	Digest            box.Digest
	Script            string
	Manifest, Archive []byte
}

func (a Artifact) Mount() Fields {
	return Fields{"artifact_mounts": []Fields{{"content_digest": a.Digest}}}
}

func (a Artifact) Run() string { return a.Digest.MountPath() + "/bin/run" }

func (n *Newest) Prepare(a Artifact, key any) (ready bool, err error) {
	var reply Fields
	err = n.Call("box_prepare_artifact", Fields{"file_key": key, "descriptor": Fields{
		"content_digest": a.Digest, "manifest": json.RawMessage(a.Manifest), "archive_size": len(a.Archive), "archive_sha256": DigestOf(a.Archive),
	}}, &reply)
	if err == nil {
		expect.Equal(n, "the artifact's names", []any{reply["content_digest"], reply["mount_path"]}, []any{string(a.Digest), a.Digest.MountPath()})
	}
	return reply["ready"] == true, err
}

func (n *Newest) Session(more ...Fields) (session Fields) {
	n.Helper()
	n.Must("box_create_session", n.Spec(Later(more...)), &session)
	return session
}
