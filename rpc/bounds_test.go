package rpc

import (
	"fmt"
	goruntime "runtime"
	"strings"
	"testing"

	"langbox/internal/expect"
	"langbox/rpc/wire"
)

func TestLongListsAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	const count = 1_000_000
	list := func(item string) string { return "[" + strings.Repeat(item+",", count) + item + "]" }
	var mapping strings.Builder
	for i := range count {
		fmt.Fprintf(&mapping, `"%x":"",`, i)
	}
	c := &connection{Server: newFixture(t, "i").Server}
	for _, request := range []struct{ action, data, says string }{
		{"box_exec", `{"extra_mounts":` + list("{}") + "}", `"extra_mounts" goes past`},
		{"box_create_session", `{"artifact_mounts":` + list("{}") + "}", `"artifact_mounts" goes past`},
		{"box_exec", `{"env":{` + mapping.String() + `"":""}}`, `"env" goes past`},
		{"box_start_managed_process", `{"spec":{"args":` + list(`""`) + "}}", `"args" goes past`},
		{"box_install_skill_zip", `{"source_paths":` + list(`""`) + "}", `"source_paths" goes past`},
		{"box_prepare_artifact", `{"descriptor":{"files":` + list("{}") + "}}", `"files" goes past`},
		{"box_init", "{" + mapping.String() + `"":""}`, "16384 entries"},
		{"box_init", `{"local":{"allowed_mount_roots":"` + strings.Repeat("a,", count) + `"}}`, "1048576 bytes"},
		{"box_init", `{"local":{"allowed_mount_roots":"` + strings.Repeat("a,", count/2) + `"}}`, "allowed_mount_roots must be a list"},
	} {
		data := []byte(request.data)
		var before, after goruntime.MemStats
		goruntime.ReadMemStats(&before)
		_, err := c.handle(t.Context(), &wire.Request{Action: request.action, Data: data, Context: testScope})
		goruntime.ReadMemStats(&after)
		expect.Mentions(t, describe(err), "BoxValidationError", request.says)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 12<<20 {
			t.Errorf("%.40s allocated %d bytes", request.data, allocated)
		}
	}
}

func TestTheConfigDoesNotGrowWithEachCall(t *testing.T) {
	f := newFixture(t, "i")
	pad := strings.Repeat("x", 600<<10)
	f.must("box_init", `{"first": "`+pad+`"}`)
	f.must("box_init", `{"first": "`+pad+`"}`)
	_, err := f.call("box_init", `{"second": "`+pad+`"}`)
	expect.Mentions(t, err, "BoxValidationError", "earlier calls")
}
