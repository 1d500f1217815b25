//go:build linux

package tests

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
)

func TestAWholeRunOfTheNewestClient(t *testing.T) {
	settings := map[string]func(*testing.T) setting{
		"jail":       func(*testing.T) setting { return setting{engine: "builtin", owner: &stranger} },
		"containerd": func(*testing.T) setting { return setting{engine: "containerd"} },
		"e2b": func(t *testing.T) setting {
			s, _ := onE2B(t)
			return s
		},
		"host": func(*testing.T) setting { return setting{engine: "host"} },
	}
	for name, setting := range settings {
		for transport, stdio := range map[string]bool{"WebSocket": false, "stdio": true} {
			t.Run(name+" over "+transport, func(t *testing.T) { playARun(t, startNewest(t, setting(t), stdio)) })
		}
	}
}

func playARun(t *testing.T, n *newest) {
	expect.Equal(t, "the reply to init", n.init("network"), fields{
		"initialized": true, "network_workspace": true, "directory_archive": true, "artifact_cache_preflight": true, "file_chunk_256k": true,
	})
	own := fields{"backend": n.status().Backend.Name}
	session := n.session(own)
	expect.Equal(t, "the session", []any{session["status"], session["backend_name"]}, []any{"idle", own["backend"]})
	same := fields{"expected_session_generation": session["session_generation"]}
	run := later(own, same)

	attachment := make([]byte, 700<<10)
	_, _ = rand.Read(attachment)
	expect.NoError(t, n.upload("/workspace/inbox/run-1/照片 1.bin", attachment, same))
	n.startProcess("p", "cat")

	skill := newArtifact(t, "skilled")
	const work = `mkdir -p outbox/run-1/sub && cat inbox/run-1/* >outbox/run-1/copy && printf x >outbox/run-1/sub/tool && chmod 700 outbox/run-1/sub/tool && : >empty && `
	_, err := n.try(work+skill.run(), run, skill.mount())
	expect.Equal(t, "whether the refusal begins with its class", strings.HasPrefix(fmt.Sprint(err), "BoxArtifactNotPreparedError:"), true)
	n.prints("ls", "inbox", run)
	for _, key := range []any{nil, n.send(skill.archive)} {
		ready, err := n.prepare(skill, key)
		expect.NoError(t, err)
		expect.Equal(t, "whether it is ready", ready, key != nil)
	}
	n.prints(work+skill.run(), "skilled", run, skill.mount())
	if n.engine != "host" {
		n.prints("! (chmod u+w "+skill.run()+" || echo >>"+skill.run()+" || mv "+skill.digest.MountPath()+" /tmp) 2>/dev/null; "+skill.run(), "skilled", run)
	}
	expect.Equal(t, "the process that ran all along", n.processState("p").Status, "running")

	abandon, abandoned := context.WithCancel(t.Context())
	defer abandoned()
	go func() {
		_ = n.peer.Call(abandon, "box_exec", &wire.Context{Instance: instance, Workspace: "w", Generation: 1}, n.spec(run, fields{"cmd": "sleep 27182818"}), nil)
	}()
	expect.Eventually(t, "the command runs", func() bool { return len(processesWith("sleep\x0027182818")) > 0 })
	var reply fields
	n.must("box_get_session", fields{"session_id": "s"}, &reply)
	expect.Equal(t, "the status", reply["status"], "running")
	n.must("__cancel_action", fields{"seq_id": n.lastSeq}, &reply)
	expect.Equal(t, "whether it was cancelled", reply["cancelled"], true)
	expect.Eventually(t, "the command has ended", func() bool { return len(processesWith("sleep\x0027182818")) == 0 })

	for path, want := range map[string][]byte{"/workspace/outbox/run-1/copy": attachment, "/workspace/empty": nil} {
		got, err := n.download(path, same)
		expect.NoError(t, err)
		expect.Equal(t, "whether "+path+" arrived whole", bytes.Equal(got, want), true)
	}
	n.prints("echo small >outbox/run-1/copy", "", run)
	archive, err := n.download("/workspace/outbox", same, fields{"directory_archive": true})
	expect.NoError(t, err)
	expect.Equal(t, "the archive", unzip(t, archive), []string{"run-1/copy 644 small\n", "run-1/sub/tool 755 x"})

	cleanUp := fields{"session_id": "s", "io_scope": "run-1", "expected_session_generation": session["session_generation"]}
	n.must("box_cleanup_run_files", cleanUp, nil)
	n.prints("find inbox outbox", "inbox\noutbox", run)
	n.must("box_delete_session", fields{"session_id": "s"}, nil)
	expect.Equal(t, "whether the workspace is left", exists(fmt.Sprint(session["host_path"])), false)

	_, err = n.try("true", run)
	expect.Mentions(t, err, "BoxSessionNotFoundError:")
	n.prints("mkdir -p inbox/run-1", "", later())
	n.must("box_cleanup_run_files", cleanUp, nil)
	expect.Mentions(t, n.upload("/workspace/late", nil, same), "BoxSessionNotFoundError:")
	n.prints("ls . inbox", ".:\ninbox\n\ninbox:\nrun-1", later())
}

func TestABadTransferIsRefusedAndLeavesTheOldFile(t *testing.T) {
	n := startNewest(t, setting{engine: "builtin"}, false)
	n.init("network", fields{"limits": fields{"max_rpc_file_bytes": 1000}})
	outside := n.dir + "/outside"
	writeFile(t, outside+"/secret", "secret")
	n.prints(`echo old >file; mkdir dir; ln -s `+outside+` out; ln -s file link; ln -s dir inside; mkfifo fifo; echo 2 >twin; ln twin dir/twin; head -c 1001 /dev/zero >big`, "", later())

	content := []byte("new")
	for _, wrong := range []fields{{"sha256": digestOf(nil)}, {"size": 2}, {"file_key": newKey()}, {"file_key": "plain.zip"}} {
		expect.Mentions(t, n.upload("/workspace/file", content, wrong), "BoxValidationError:")
	}
	expect.Mentions(t, n.upload("/workspace/file", make([]byte, 1001)), "BoxValidationError:", "1000 bytes")
	bad := []string{"file", "/workspace", "/workspace/", "/workspace/../tmp/x", "/workspace//file", "/tmp/x", "/workspace2/x", "/workspace/dir", "/workspace/link",
		"/workspace/fifo", "/workspace/fifo/x", "/workspace/out/secret", "/workspace/inside/twin", "/workspace/file/x", "/workspace/" + strings.Repeat("x", 5000)}
	for _, path := range bad {
		expect.Mentions(t, n.upload(path, content), "BoxValidationError:")
	}
	for _, path := range append(bad, "/workspace/twin", "/workspace/big", "/workspace/missing") {
		_, err := n.download(path)
		expect.Mentions(t, err, "BoxValidationError:")
	}
	n.prints("cat file; ls -A | wc -l", "old\n8", later())

	for says, script := range map[string]string{
		"regular file": "ln -s /etc/passwd d/link", "hard links": "ln file d", "levels deep": "mkdir -p d/1/2/3/4/5/6/7/8/9/0/1/2/3/4/5/6/7",
		"more than 512": "cd d; seq 513 | xargs touch", "exceeds the limit": "truncate -s 17M d/big", "archive exceeds": "truncate -s 11M d/a d/b",
	} {
		n.prints("rm -rf d; mkdir d; "+script, "", later())
		_, err := n.download("/workspace/d", fields{"directory_archive": true})
		expect.Mentions(t, err, "BoxValidationError:", says)
	}

	n.prints("ln -s "+outside+" inbox; mkdir outbox; ln -s "+outside+" outbox/secret", "", later())
	n.must("box_cleanup_run_files", fields{"session_id": "s", "io_scope": "secret"}, nil)
	expect.Equal(t, "the file outside", shell(t, `cat "$1"/*`, outside), "secret")
	expect.Mentions(t, n.call("box_cleanup_run_files", fields{"session_id": "s", "io_scope": ".."}, nil), "BoxValidationError:")

	readOnly := fields{"session_id": "ro", "host_path_mode": "ro"}
	n.prints("! touch file 2>/dev/null", "", later(readOnly))
	expect.Mentions(t, n.upload("/workspace/file", content, readOnly), "read-only")
	expect.Mentions(t, n.call("box_cleanup_run_files", fields{"session_id": "ro", "io_scope": "x"}, nil), "read-only")
}

func TestAnUploadBelongsToItsContextAndGoesWithItsConnection(t *testing.T) {
	n := startNewest(t, setting{engine: "builtin"}, false)
	n.init("network")
	n.session()
	waiting := func() int {
		return strings.Count(shell(t, `ls -l /proc/$1/fd 2>/dev/null | grep /upload || true`, fmt.Sprint(n.process.Process.Pid)), "(deleted)")
	}
	for _, owner := range []*wire.Context{nil, {Instance: instance, Workspace: "other", Generation: 1}} {
		key := newKey()
		expect.NoError(t, n.peer.Call(t.Context(), "__file_chunk", owner, fields{"file_key": key, "chunk_base64": "", "chunk_index": 0, "chunk_amount": 1}, nil))
		err := n.call("box_upload_file", fields{"session_id": "s", "path": "/workspace/f", "file_key": key, "size": 0, "sha256": digestOf(nil)}, nil)
		expect.Mentions(t, err, "names no upload")
	}
	key := n.send([]byte("abandoned"))
	expect.Equal(t, "the uploads waiting", waiting(), 3)
	expect.NoError(t, n.peer.Call(t.Context(), "box_status", &wire.Context{Instance: instance, Workspace: "w", Generation: 2}, fields{}, nil))
	expect.Mentions(t, n.call("__file_chunk", fields{"file_key": newKey(), "chunk_base64": "", "chunk_index": 0, "chunk_amount": 1}, nil), "Stale")
	n.must("box_delete_file_transfer", fields{"file_key": key}, nil)
	expect.Equal(t, "the uploads waiting after a deletion", waiting(), 2)

	conn := n.connect()
	half := fields{"file_key": "half.zip", "chunk_base64": "", "chunk_index": 0, "chunk_amount": 2}
	expect.NoError(t, n.peer.Call(t.Context(), "__file_chunk", nil, half, nil))
	half["chunk_base64"], half["file_key"] = make([]byte, 17<<10), "large.zip"
	expect.Mentions(t, n.peer.Call(t.Context(), "__file_chunk", nil, half, nil), "16384") // larger ones were offered on the other connection
	_ = conn.CloseNow()
	expect.Eventually(t, "its upload is gone", func() bool { return waiting() == 2 })
}

func TestAnArtifactFromTheHostJoinsARunningSession(t *testing.T) {
	forEach(t, isolating, func(t *testing.T, s setting) {
		n := startNewest(t, s, false)
		n.init("legacy")
		spec := later(fields{"host_path": n.workspace})
		n.prints("echo kept >/tmp/mark", "", spec)
		skill, dir := newArtifact(t, "skilled"), n.dir+"/box/revisions/1"
		writeFile(t, dir+"/manifest.json", string(skill.manifest))
		mount := fields{"host_path": dir + "/package", "mount_path": skill.digest.MountPath(), "mode": "ro", "content_digest": skill.digest, "manifest_path": dir + "/manifest.json"}
		mounts := fields{"extra_mounts": []fields{mount}}

		writeFile(t, dir+"/package/bin/run", strings.ToUpper(skill.script))
		_, err := n.try("true", spec, mounts)
		expect.Mentions(t, err, "BoxValidationError:", "differs from the manifest")
		writeFile(t, dir+"/package/bin/run", skill.script)
		writeFile(t, dir+"/package/unlisted", "")
		n.prints("cat /tmp/mark; "+skill.run()+"; cd "+skill.digest.MountPath()+"; stat -c '%n %a' * */*", "kept\nskilled\nbin 755\nbin/run 555", spec, mounts)

		_, err = n.try("true", spec, fields{"extra_mounts": []fields{{"host_path": dir, "mount_path": "/workspace/more"}}})
		expect.Mentions(t, err, "BoxSessionConflictError:", "extra_mounts")
		n.prints("cat /tmp/mark", "kept", spec)
		mount["mount_path"] = "/workspace/elsewhere"
		_, err = n.try("true", spec, mounts)
		expect.Mentions(t, err, "BoxValidationError:", "mount_path")
	})
}

func TestTheArtifactCacheKeepsWhatIsMounted(t *testing.T) {
	n := startNewest(t, setting{engine: "builtin"}, false)
	first, second := newArtifact(t, "first"), newArtifact(t, "other")
	n.init("network", fields{"limits": fields{"max_artifact_cache_bytes": len(first.script)}})
	swapped := first
	swapped.archive = second.archive
	_, err := n.prepare(swapped, n.send(swapped.archive))
	expect.Mentions(t, err, "BoxValidationError:", "differs")
	_, err = n.prepare(first, n.send(first.archive))
	expect.NoError(t, err)
	n.prints(first.run(), "first", later(first.mount()))
	_, err = n.prepare(second, n.send(second.archive))
	expect.Mentions(t, err, "BoxCapacityExceededError:")
	n.must("box_delete_session", fields{"session_id": "s"}, nil)
	_, err = n.prepare(second, n.send(second.archive))
	expect.NoError(t, err)
	ready, err := n.prepare(first, nil)
	expect.NoError(t, err)
	expect.Equal(t, "whether the first is still there", ready, false)
}

func TestNetworkModeHoldsAPrivateWorkspaceToItsQuota(t *testing.T) {
	quota := later(fields{"workspace_quota_mb": 8})
	n := startNewest(t, setting{engine: "builtin"}, false)
	n.init("network", fields{"limits": fields{"max_workspace_entries": 10}})
	n.prints(fills("big")+"; rm big", "8", quota)
	_, err := n.try("seq 11 | xargs touch", quota)
	expect.Mentions(t, err, "BoxValidationError:", "max_workspace_entries")

	n = startNewest(t, setting{engine: "builtin", daemon: &stranger}, false) // an ordinary user cannot get a hard quota
	n.init("network")
	n.prints("head -c 7M /dev/zero >big", "", quota)
	expect.Mentions(t, n.upload("/workspace/more", make([]byte, 2<<20)), "workspace_quota_mb")
	for _, breach := range []string{"head -c 9M /dev/zero >big", "mkdir d; head -c 9M /dev/zero >d/big; chmod 0 d"} {
		_, err = n.try(breach, quota)
		expect.Mentions(t, err, "BoxValidationError:", "quota")
		n.prints("ls -A", "", quota)
	}
}

func TestTheSettingsOfALaterSession(t *testing.T) {
	n := startNewest(t, setting{engine: "builtin", operator: "allow_host: false"}, false)
	n.init("network", fields{"limits": fields{"max_sessions": 3}, "instance_id": "one"})
	n.session(fields{"workspace_max_sessions": 1})
	var status struct {
		Capacity fields `json:"capacity"`
	}
	n.must("box_status", fields{}, &status)
	expect.Equal(t, "the capacity", status.Capacity, fields{"limit": 3.0, "used": 1.0, "remaining": 2.0})
	for says, spec := range map[string]fields{
		"BoxCapacityExceededError:": {"workspace_max_sessions": 1},
		"idle_ttl_sec":              {"idle_ttl_sec": 0},
		"host_path must be null":    {"host_path": n.dir + "/box"},
		"allow_host":                {"backend": "host"},
		"needs backend: e2b":        {"e2b_config": fields{"api_key": "k"}},
		"no credentials":            {"backend": "e2b", "e2b_config": fields{"api_key": "k", "api_url": "http://user:hunter2@localhost"}},
	} {
		_, err := n.try("true", later(spec, fields{"session_id": "second"}))
		expect.Mentions(t, err, says)
		expect.Equal(t, "whether a secret is repeated", strings.Contains(fmt.Sprint(err), "hunter2"), false)
	}
	expect.Mentions(t, n.call("box_init", fields{"file_transfer_mode": "legacy"}, nil), "while there are sessions")
	expect.Mentions(t, n.call("box_init", fields{"instance_id": "two"}, nil), "instance_id")
	n.must("box_shutdown", fields{}, nil)

	n.session(fields{"persistent": true, "idle_ttl_sec": 1})
	expect.Eventually(t, "the persistent session has gone idle", func() bool { return n.status().Sessions == 0 })
	expect.Eventually(t, "a LangBot that knows no mode gets its own", func() bool {
		return n.call("box_init", fields{"enabled": true, "local": fields{"host_root": n.dir + "/box"}}, nil) == nil
	})
	n.prints("pwd", "/workspace")
}

func TestTheListOfBackendsIsTrue(t *testing.T) {
	list := func(n *newest) (summary []string) {
		var reply struct {
			Backends []fields `json:"backends"`
		}
		n.must("box_get_backends", fields{"refresh": true}, &reply)
		for _, b := range reply.Backends {
			limits, _ := b["limit_capabilities"].(fields)
			summary = append(summary, fmt.Sprintln(b["name"], b["available"], b["reason"], b["managed_processes"], len(limits), limits["cpus"], limits["memory_mb"], limits["workspace_quota_mb"]))
		}
		return summary
	}
	const missing = " false environment_unavailable false 7 false false false\n"
	n := startNewest(t, setting{engine: "containerd"}, false)
	n.init("network", fields{"docker": fields{"cpu_limit_enabled": false}})
	expect.Equal(t, "root's", list(n), []string{"docker true <nil> true 7 false true true\n", "e2b" + missing, "nsjail true <nil> true 7 true true true\n"})
	n = startNewest(t, setting{engine: "builtin", daemon: &stranger}, false)
	n.init("legacy")
	expect.Equal(t, "a user's", list(n), []string{"docker" + missing, "e2b" + missing, "nsjail true <nil> true 7 false false false\n"})
	n.init("legacy", fields{"admission": fields{"required": true}})
	expect.Mentions(t, list(n), "docker false policy_restricted", "nsjail false")
}

func TestAWorkspacesOwnE2B(t *testing.T) {
	s, _ := onE2B(t)
	account := fields{"api_key": box.Getenv(s.env, "E2B_API_KEY"), "api_url": box.Getenv(s.env, "E2B_API_URL"), "sandbox_url": box.Getenv(s.env, "E2B_SANDBOX_URL")}
	with := func(key string, value any) fields {
		changed := maps.Clone(account)
		changed[key] = value
		return changed
	}
	availability := func(n *newest, account fields) string {
		var reply struct {
			Backends []fields `json:"backends"`
		}
		n.must("box_get_backends", fields{"e2b_config": account, "validate_e2b_template": true}, &reply)
		return fmt.Sprint(reply.Backends[1]["available"], " ", reply.Backends[1]["reason"])
	}
	n := startNewest(t, setting{engine: "builtin"}, false)
	n.init("network")
	expect.Equal(t, "a good account", availability(n, account), "true <nil>")
	expect.Equal(t, "a wrong key", availability(n, with("api_key", "e2b_0bad")), "false authentication_failed")
	expect.Equal(t, "a missing template", availability(n, with("template", "missing")), "false environment_unavailable")
	own := later(fields{"backend": "e2b", "e2b_config": account, "host_path_mode": "none"})
	expect.Equal(t, "the engine beside the configured one", n.exec("true", own).Engine, "e2b")
	expect.Equal(t, "the configured one", n.exec("true", later(fields{"session_id": "other"})).Engine, "builtin")
	_, err := n.try("true", own, fields{"e2b_config": with("api_key", "e2b_0bad")})
	expect.Mentions(t, err, "BoxSessionConflictError:", "e2b_config")
	expect.Equal(t, "whether a key is repeated", strings.Contains(fmt.Sprint(err, n.log()), "e2b_0bad"), false)

	n = startNewest(t, setting{engine: "builtin", operator: "e2b: {addresses: [e2b.invalid]}"}, false)
	n.init("network")
	expect.Equal(t, "an address that the operator has not listed", availability(n, account), "false policy_restricted")
	_, err = n.try("true", own)
	expect.Mentions(t, err, "e2b.addresses")
}

func TestStorageAnalysis(t *testing.T) {
	analyse := func(n *newest) (total int, places []string) {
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
		n.must("box_get_storage_analysis", fields{}, &reply)
		for _, p := range reply.Places {
			if p.Bytes += 500_000; p.Files+p.Errors > 0 {
				places = append(places, fmt.Sprint(p.Key, " ", p.Kind, " ", p.Scope, " ", p.Bytes/1_000_000, " ", p.Files, " ", p.Errors))
			}
		}
		return reply.Bytes / 1_000_000, places
	}
	const fill = `mkdir -p inbox .mcp ~/.cache; ln -s /usr usr; head -c 1000000 /dev/zero | tee inbox/a inbox/b .mcp/c ~/.cache/d >/tmp/e`
	n := startNewest(t, setting{engine: "builtin", owner: &stranger}, false)
	n.init("legacy")
	n.prints(fill, "")
	n.prints(fill, "", later(fields{"session_id": "scratch"}))
	total, places := analyse(n)
	expect.Equal(t, "the total", total, 10)
	expect.Equal(t, "the places", places, []string{
		"workspace root runtime_host 3 4 0", "mcp detail runtime_host 1 1 0", "inbox detail runtime_host 2 2 0",
		"session_workspaces root sandbox_sessions 3 4 0", "managed_process_workspaces detail sandbox_sessions 1 1 0",
		"session_caches root sandbox_sessions 2 2 0", "session_temp root sandbox_sessions 2 2 0",
	})
	n.must("box_shutdown", fields{}, nil)
	n.init("network", fields{"local": fields{"host_root": filepath.Join(n.dir, "ignored")}})
	n.prints(fill, "", later())
	total, places = analyse(n)
	expect.Equal(t, "the total in network mode", total, 5)
	expect.Equal(t, "its first place", places[0], "workspace-1 root runtime_host 3 4 0")
}
