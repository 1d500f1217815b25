//go:build linux

package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"path/filepath"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

func TestAWholeRunOfTheNewestClient(t *testing.T) {
	settings := map[string]func(*testing.T) Setting{
		"jail":       func(*testing.T) Setting { return Setting{Engine: "builtin", Owner: &Stranger} },
		"containerd": func(*testing.T) Setting { return Setting{Engine: "containerd"} },
		"e2b": func(t *testing.T) Setting {
			s, _ := OnE2B(t)
			return s
		},
		"host": func(*testing.T) Setting { return Setting{Engine: "host"} },
	}
	for name, setting := range settings {
		for transport, stdio := range map[string]bool{"WebSocket": false, "stdio": true} {
			t.Run(name+" over "+transport, func(t *testing.T) { playARun(t, StartNewest(t, setting(t), stdio)) })
		}
	}
}

func playARun(t *testing.T, n *Newest) {
	expect.Equal(t, "the reply to init", n.Init("network"), Fields{
		"initialized": true, "network_workspace": true, "directory_archive": true, "artifact_cache_preflight": true, "file_chunk_256k": true,
	})
	own := Fields{"backend": n.Status().Backend.Name}
	session := n.Session(own)
	expect.Equal(t, "the session", []any{session["status"], session["backend_name"]}, []any{"idle", own["backend"]})
	same := Fields{"expected_session_generation": session["session_generation"]}
	run := Later(own, same)

	attachment := make([]byte, 700<<10)
	_, _ = rand.Read(attachment)
	expect.NoError(t, n.Upload("/workspace/inbox/run-1/照片 1.bin", attachment, same))
	n.StartProcess("p", "cat")

	skill := newArtifact(t, "skilled")
	const work = `mkdir -p outbox/run-1/sub && cat inbox/run-1/* >outbox/run-1/copy && printf x >outbox/run-1/sub/tool && chmod 700 outbox/run-1/sub/tool && : >empty && `
	_, err := n.Try(work+skill.Run(), run, skill.Mount())
	expect.Equal(t, "whether the refusal begins with its class", strings.HasPrefix(fmt.Sprint(err), "BoxArtifactNotPreparedError:"), true)
	n.Prints("ls", "inbox", run)
	for _, key := range []any{nil, n.Send(skill.Archive)} {
		ready, err := n.Prepare(skill, key)
		expect.NoError(t, err)
		expect.Equal(t, "whether it is ready", ready, key != nil)
	}
	n.Prints(work+skill.Run(), "skilled", run, skill.Mount())
	if n.Engine != "host" {
		n.Prints("! (chmod u+w "+skill.Run()+" || echo >>"+skill.Run()+" || mv "+skill.Digest.MountPath()+" /tmp) 2>/dev/null; "+skill.Run(), "skilled", run)
	}
	expect.Equal(t, "the process that ran all along", n.ProcessState("p").Status, "running")

	abandon, abandoned := context.WithCancel(t.Context())
	defer abandoned()
	sleep, running := LongSleep()
	go func() {
		scope := &wire.Context{Instance: Instance, Workspace: "w", Generation: 1}
		_ = n.Peer.Call(abandon, "box_exec", scope, n.Spec(run, Fields{"cmd": sleep}), nil)
	}()
	expect.Eventually(t, "the command runs", running)
	var reply Fields
	n.Must("box_get_session", Fields{"session_id": "s"}, &reply)
	expect.Equal(t, "the status", reply["status"], "running")
	n.Must("__cancel_action", Fields{"seq_id": n.LastSeq}, &reply)
	expect.Equal(t, "whether it was cancelled", reply["cancelled"], true)
	expect.Eventually(t, "the command has ended", func() bool { return !running() })

	for path, want := range map[string][]byte{"/workspace/outbox/run-1/copy": attachment, "/workspace/empty": nil} {
		got, err := n.Download(path, same)
		expect.NoError(t, err)
		expect.Equal(t, "whether "+path+" arrived whole", bytes.Equal(got, want), true)
	}
	n.Prints("echo small >outbox/run-1/copy", "", run)
	archive, err := n.Download("/workspace/outbox", same, Fields{"directory_archive": true})
	expect.NoError(t, err)
	expect.Equal(t, "the archive", unzip(t, archive), []string{"run-1/copy 644 small\n", "run-1/sub/tool 755 x"})

	cleanUp := Fields{"session_id": "s", "io_scope": "run-1", "expected_session_generation": session["session_generation"]}
	n.Must("box_cleanup_run_files", cleanUp, nil)
	n.Prints("find inbox outbox", "inbox\noutbox", run)
	n.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	expect.Equal(t, "whether the workspace is left", Exists(fmt.Sprint(session["host_path"])), false)

	_, err = n.Try("true", run)
	expect.Mentions(t, err, "BoxSessionNotFoundError:")
	n.Prints("mkdir -p inbox/run-1", "", Later())
	n.Must("box_cleanup_run_files", cleanUp, nil)
	expect.Mentions(t, n.Upload("/workspace/late", nil, same), "BoxSessionNotFoundError:")
	n.Prints("ls . inbox", ".:\ninbox\n\ninbox:\nrun-1", Later())
}

func TestABadTransferIsRefusedAndLeavesTheOldFile(t *testing.T) {
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	n.Init("network", Fields{"limits": Fields{"max_rpc_file_bytes": 1000}})
	outside := n.Dir + "/outside"
	WriteFile(t, outside+"/secret", "secret")
	n.Prints(`echo old >file; mkdir dir; ln -s `+outside+` out; ln -s file link; ln -s dir inside; mkfifo fifo; echo 2 >twin; ln twin dir/twin; head -c 1001 /dev/zero >big`, "", Later())

	content := []byte("new")
	for _, wrong := range []Fields{{"sha256": DigestOf(nil)}, {"size": 2}, {"file_key": NewKey()}, {"file_key": "plain.zip"}} {
		expect.Mentions(t, n.Upload("/workspace/file", content, wrong), "BoxValidationError:")
	}
	expect.Mentions(t, n.Upload("/workspace/file", make([]byte, 1001)), "BoxValidationError:", "1000 bytes")
	bad := []string{"file", "/workspace", "/workspace/", "/workspace/../tmp/x", "/workspace//file", "/tmp/x", "/workspace2/x", "/workspace/dir", "/workspace/link",
		"/workspace/fifo", "/workspace/fifo/x", "/workspace/out/secret", "/workspace/inside/twin", "/workspace/file/x", "/workspace/" + strings.Repeat("x", 5000)}
	for _, path := range bad {
		expect.Mentions(t, n.Upload(path, content), "BoxValidationError:")
	}
	for _, path := range append(bad, "/workspace/twin", "/workspace/big", "/workspace/missing") {
		_, err := n.Download(path)
		expect.Mentions(t, err, "BoxValidationError:")
	}
	n.Prints("cat file; ls -A | wc -l", "old\n8", Later())

	for says, script := range map[string]string{
		"regular file": "ln -s /etc/passwd d/link", "hard links": "ln file d", "levels deep": "mkdir -p d/1/2/3/4/5/6/7/8/9/0/1/2/3/4/5/6/7",
		"more than 512": "cd d; seq 513 | xargs touch", "exceeds the limit": "truncate -s 17M d/big", "archive exceeds": "truncate -s 11M d/a d/b",
	} {
		n.Prints("rm -rf d; mkdir d; "+script, "", Later())
		_, err := n.Download("/workspace/d", Fields{"directory_archive": true})
		expect.Mentions(t, err, "BoxValidationError:", says)
	}

	n.Prints("ln -s "+outside+" inbox; mkdir outbox; ln -s "+outside+" outbox/secret", "", Later())
	n.Must("box_cleanup_run_files", Fields{"session_id": "s", "io_scope": "secret"}, nil)
	expect.Equal(t, "the file outside", Shell(t, `cat "$1"/*`, outside), "secret")
	expect.Mentions(t, n.Call("box_cleanup_run_files", Fields{"session_id": "s", "io_scope": ".."}, nil), "BoxValidationError:")

	readOnly := Fields{"session_id": "ro", "host_path_mode": "ro"}
	n.Prints("! touch file 2>/dev/null", "", Later(readOnly))
	expect.Mentions(t, n.Upload("/workspace/file", content, readOnly), "read-only")
	expect.Mentions(t, n.Call("box_cleanup_run_files", Fields{"session_id": "ro", "io_scope": "x"}, nil), "read-only")
}

func TestAnUploadBelongsToItsContextAndGoesWithItsConnection(t *testing.T) {
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	n.Init("network")
	n.Session()
	waiting := func() int {
		return strings.Count(Shell(t, `ls -l /proc/$1/fd 2>/dev/null | grep /upload || true`, fmt.Sprint(n.Process.Process.Pid)), "(deleted)")
	}
	for _, owner := range []*wire.Context{nil, {Instance: Instance, Workspace: "other", Generation: 1}} {
		key := NewKey()
		expect.NoError(t, n.Peer.Call(t.Context(), "__file_chunk", owner, Fields{"file_key": key, "chunk_base64": "", "chunk_index": 0, "chunk_amount": 1}, nil))
		err := n.Call("box_upload_file", Fields{"session_id": "s", "path": "/workspace/f", "file_key": key, "size": 0, "sha256": DigestOf(nil)}, nil)
		expect.Mentions(t, err, "names no upload")
	}
	key := n.Send([]byte("abandoned"))
	expect.Equal(t, "the uploads waiting", waiting(), 3)
	expect.NoError(t, n.Peer.Call(t.Context(), "box_status", &wire.Context{Instance: Instance, Workspace: "w", Generation: 2}, Fields{}, nil))
	expect.Mentions(t, n.Call("__file_chunk", Fields{"file_key": NewKey(), "chunk_base64": "", "chunk_index": 0, "chunk_amount": 1}, nil), "Stale")
	n.Must("box_delete_file_transfer", Fields{"file_key": key}, nil)
	expect.Equal(t, "the uploads waiting after a deletion", waiting(), 2)

	conn := n.Connect()
	half := Fields{"file_key": "half.zip", "chunk_base64": "", "chunk_index": 0, "chunk_amount": 2}
	expect.NoError(t, n.Peer.Call(t.Context(), "__file_chunk", nil, half, nil))
	half["chunk_base64"], half["file_key"] = make([]byte, 17<<10), "large.zip"
	expect.Mentions(t, n.Peer.Call(t.Context(), "__file_chunk", nil, half, nil), "16384") // larger ones were offered on the other connection
	_ = conn.CloseNow()
	expect.Eventually(t, "its upload is gone", func() bool { return waiting() == 2 })
}

func TestAnArtifactFromTheHostJoinsARunningSession(t *testing.T) {
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		n := StartNewest(t, s, false)
		n.Init("legacy")
		spec := Later(Fields{"host_path": n.Workspace})
		n.Prints("echo kept >/tmp/mark", "", spec)
		skill, dir := newArtifact(t, "skilled"), n.Dir+"/box/revisions/1"
		WriteFile(t, dir+"/manifest.json", string(skill.Manifest))
		mount := Fields{"host_path": dir + "/package", "mount_path": skill.Digest.MountPath(), "mode": "ro", "content_digest": skill.Digest, "manifest_path": dir + "/manifest.json"}
		mounts := Fields{"extra_mounts": []Fields{mount}}

		WriteFile(t, dir+"/package/bin/run", strings.ToUpper(skill.Script))
		_, err := n.Try("true", spec, mounts)
		expect.Mentions(t, err, "BoxValidationError:", "differs from the manifest")
		WriteFile(t, dir+"/package/bin/run", skill.Script)
		WriteFile(t, dir+"/package/unlisted", "")
		n.Prints("cat /tmp/mark; "+skill.Run()+"; cd "+skill.Digest.MountPath()+"; stat -c '%n %a' * */*", "kept\nskilled\nbin 755\nbin/run 555", spec, mounts)

		_, err = n.Try("true", spec, Fields{"extra_mounts": []Fields{{"host_path": dir, "mount_path": "/workspace/more"}}})
		expect.Mentions(t, err, "BoxSessionConflictError:", "extra_mounts")
		n.Prints("cat /tmp/mark", "kept", spec)
		mount["mount_path"] = "/workspace/elsewhere"
		_, err = n.Try("true", spec, mounts)
		expect.Mentions(t, err, "BoxValidationError:", "mount_path")
	})
}

func TestTheArtifactCacheKeepsWhatIsMounted(t *testing.T) {
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	first, second := newArtifact(t, "first"), newArtifact(t, "other")
	n.Init("network", Fields{"limits": Fields{"max_artifact_cache_bytes": len(first.Script)}})
	swapped := first
	swapped.Archive = second.Archive
	_, err := n.Prepare(swapped, n.Send(swapped.Archive))
	expect.Mentions(t, err, "BoxValidationError:", "differs")
	_, err = n.Prepare(first, n.Send(first.Archive))
	expect.NoError(t, err)
	n.Prints(first.Run(), "first", Later(first.Mount()))
	_, err = n.Prepare(second, n.Send(second.Archive))
	expect.Mentions(t, err, "BoxCapacityExceededError:")
	n.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	_, err = n.Prepare(second, n.Send(second.Archive))
	expect.NoError(t, err)
	ready, err := n.Prepare(first, nil)
	expect.NoError(t, err)
	expect.Equal(t, "whether the first is still there", ready, false)
}

func TestNetworkModeHoldsAPrivateWorkspaceToItsQuota(t *testing.T) {
	quota := Later(Fields{"workspace_quota_mb": 8})
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	n.Init("network", Fields{"limits": Fields{"max_workspace_entries": 10}})
	n.Prints(Fills("big")+"; rm big", "8", quota)
	_, err := n.Try("seq 11 | xargs touch", quota)
	expect.Mentions(t, err, "BoxValidationError:", "max_workspace_entries")

	n = StartNewest(t, Setting{Engine: "builtin", Daemon: &Stranger}, false) // an ordinary user cannot get a hard quota
	n.Init("network")
	n.Prints("head -c 7M /dev/zero >big", "", quota)
	expect.Mentions(t, n.Upload("/workspace/more", make([]byte, 2<<20)), "workspace_quota_mb")
	for _, breach := range []string{"head -c 9M /dev/zero >big", "mkdir d; head -c 9M /dev/zero >d/big; chmod 0 d"} {
		_, err = n.Try(breach, quota)
		expect.Mentions(t, err, "BoxValidationError:", "quota")
		n.Prints("ls -A", "", quota)
	}
}

func TestTheSettingsOfALaterSession(t *testing.T) {
	n := StartNewest(t, Setting{Engine: "builtin", Operator: "allow_host: false"}, false)
	n.Init("network", Fields{"limits": Fields{"max_sessions": 3}, "instance_id": "one"})
	n.Session(Fields{"workspace_max_sessions": 1})
	var status struct {
		Capacity Fields `json:"capacity"`
	}
	n.Must("box_status", Fields{}, &status)
	expect.Equal(t, "the capacity", status.Capacity, Fields{"limit": 3.0, "used": 1.0, "remaining": 2.0})
	for says, spec := range map[string]Fields{
		"BoxCapacityExceededError:": {"workspace_max_sessions": 1},
		"idle_ttl_sec":              {"idle_ttl_sec": 0},
		"host_path must be null":    {"host_path": n.Dir + "/box"},
		"allow_host":                {"backend": "host"},
		"needs backend: e2b":        {"e2b_config": Fields{"api_key": "k"}},
		"no credentials":            {"backend": "e2b", "e2b_config": Fields{"api_key": "k", "api_url": "http://user:hunter2@localhost"}},
	} {
		_, err := n.Try("true", Later(spec, Fields{"session_id": "second"}))
		expect.Mentions(t, err, says)
		expect.Equal(t, "whether a secret is repeated", strings.Contains(fmt.Sprint(err), "hunter2"), false)
	}
	expect.Mentions(t, n.Call("box_init", Fields{"file_transfer_mode": "legacy"}, nil), "while there are sessions")
	expect.Mentions(t, n.Call("box_init", Fields{"instance_id": "two"}, nil), "instance_id")
	n.Must("box_shutdown", Fields{}, nil)

	n.Session(Fields{"persistent": true, "idle_ttl_sec": 1})
	expect.Eventually(t, "the persistent session has gone idle", func() bool { return n.Status().Sessions == 0 })
	expect.Eventually(t, "a LangBot that knows no mode gets its own", func() bool {
		return n.Call("box_init", Fields{"enabled": true, "local": Fields{"host_root": n.Dir + "/box"}}, nil) == nil
	})
	n.Prints("pwd", "/workspace")
}

func TestTheListOfBackendsIsTrue(t *testing.T) {
	list := func(n *Newest) (summary []string) {
		var reply struct {
			Backends []Fields `json:"backends"`
		}
		n.Must("box_get_backends", Fields{"refresh": true}, &reply)
		for _, b := range reply.Backends {
			limits, _ := b["limit_capabilities"].(Fields)
			summary = append(summary, fmt.Sprintln(b["name"], b["available"], b["reason"], b["managed_processes"], len(limits), limits["cpus"], limits["memory_mb"], limits["workspace_quota_mb"]))
		}
		return summary
	}
	const missing = " false environment_unavailable false 7 false false false\n"
	n := StartNewest(t, Setting{Engine: "containerd"}, false)
	n.Init("network", Fields{"docker": Fields{"cpu_limit_enabled": false}})
	expect.Equal(t, "root's", list(n), []string{"docker true <nil> true 7 false true true\n", "e2b" + missing, "nsjail true <nil> true 7 true true true\n"})
	n = StartNewest(t, Setting{Engine: "builtin", Daemon: &Stranger}, false)
	n.Init("legacy")
	expect.Equal(t, "a user's", list(n), []string{"docker" + missing, "e2b" + missing, "nsjail true <nil> true 7 false false false\n"})
	n.Init("legacy", Fields{"admission": Fields{"required": true}})
	expect.Mentions(t, list(n), "docker false policy_restricted", "nsjail false")
}

func TestAWorkspacesOwnE2B(t *testing.T) {
	s, _ := OnE2B(t)
	account := Fields{"api_key": box.Getenv(s.Env, "E2B_API_KEY"), "api_url": box.Getenv(s.Env, "E2B_API_URL"), "sandbox_url": box.Getenv(s.Env, "E2B_SANDBOX_URL")}
	with := func(key string, value any) Fields {
		changed := maps.Clone(account)
		changed[key] = value
		return changed
	}
	availability := func(n *Newest, account Fields) string {
		var reply struct {
			Backends []Fields `json:"backends"`
		}
		n.Must("box_get_backends", Fields{"e2b_config": account, "validate_e2b_template": true}, &reply)
		return fmt.Sprint(reply.Backends[1]["available"], " ", reply.Backends[1]["reason"])
	}
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	n.Init("network")
	expect.Equal(t, "a good account", availability(n, account), "true <nil>")
	expect.Equal(t, "a wrong key", availability(n, with("api_key", "e2b_0bad")), "false authentication_failed")
	expect.Equal(t, "a missing template", availability(n, with("template", "missing")), "false environment_unavailable")
	own := Later(Fields{"backend": "e2b", "e2b_config": account, "host_path_mode": "none"})
	expect.Equal(t, "the engine beside the configured one", n.Exec("true", own).Engine, "e2b")
	expect.Equal(t, "the configured one", n.Exec("true", Later(Fields{"session_id": "other"})).Engine, "builtin")
	_, err := n.Try("true", own, Fields{"e2b_config": with("api_key", "e2b_0bad")})
	expect.Mentions(t, err, "BoxSessionConflictError:", "e2b_config")
	expect.Equal(t, "whether a key is repeated", strings.Contains(fmt.Sprint(err, n.Logged()), "e2b_0bad"), false)

	n = StartNewest(t, Setting{Engine: "builtin", Operator: "e2b: {addresses: [e2b.invalid]}"}, false)
	n.Init("network")
	expect.Equal(t, "an address that the operator has not listed", availability(n, account), "false policy_restricted")
	_, err = n.Try("true", own)
	expect.Mentions(t, err, "e2b.addresses")
}

func TestStorageAnalysis(t *testing.T) {
	analyse := func(n *Newest) (total int, places []string) {
		var reply struct {
			Bytes  int `json:"size_bytes"`
			Places []struct {
				Key    string `json:"key"`
				Kind   string `json:"kind"`
				Scope  string `json:"scope"`
				Bytes  int    `json:"size_bytes"`
				Files  int    `json:"file_count"`
				Errors int    `json:"error_count"`
			} `json:"directories"`
		}
		n.Must("box_get_storage_analysis", Fields{}, &reply)
		for _, p := range reply.Places {
			if p.Bytes += 500_000; p.Files+p.Errors > 0 {
				places = append(places, fmt.Sprint(p.Key, " ", p.Kind, " ", p.Scope, " ", p.Bytes/1_000_000, " ", p.Files, " ", p.Errors))
			}
		}
		return reply.Bytes / 1_000_000, places
	}
	const fill = `mkdir -p inbox .mcp ~/.cache; ln -s /usr usr; head -c 1000000 /dev/zero | tee inbox/a inbox/b .mcp/c ~/.cache/d >/tmp/e`
	n := StartNewest(t, Setting{Engine: "builtin", Owner: &Stranger}, false)
	n.Init("legacy")
	n.Prints(fill, "")
	n.Prints(fill, "", Later(Fields{"session_id": "scratch"}))
	total, places := analyse(n)
	expect.Equal(t, "the total", total, 10)
	expect.Equal(t, "the places", places, []string{
		"workspace root runtime_host 3 4 0", "mcp detail runtime_host 1 1 0", "inbox detail runtime_host 2 2 0",
		"session_workspaces root sandbox_sessions 3 4 0", "managed_process_workspaces detail sandbox_sessions 1 1 0",
		"session_caches root sandbox_sessions 2 2 0", "session_temp root sandbox_sessions 2 2 0",
	})
	n.Must("box_shutdown", Fields{}, nil)
	n.Init("network", Fields{"local": Fields{"host_root": filepath.Join(n.Dir, "ignored")}})
	n.Prints(fill, "", Later())
	total, places = analyse(n)
	expect.Equal(t, "the total in network mode", total, 5)
	expect.Equal(t, "its first place", places[0], "workspace-1 root runtime_host 3 4 0")
}
