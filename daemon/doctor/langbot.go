package doctor

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"time"

	"langbox/daemon/hook"
)

// ExamineLangBot says whether the LangBot at path uses langbox.
// Without a path, it examines every LangBot that it finds.
func (r *Report) ExamineLangBot(ctx context.Context, path string) {
	binary, err := os.Executable()
	if err != nil {
		r.add("hook", Warning, "%v", err)
		return
	}

	var found []*hook.Environment
	if path == "" {
		found = hook.Discover()
	} else if env, err := hook.Find(ctx, path); err != nil {
		r.add("hook", Warning, "%v", err)
		return
	} else {
		found = append(found, env)
	}
	if len(found) == 0 {
		r.add("hook", Info, "found no LangBot outside a container: start LangBot, or pass --langbot PATH")
	}
	for _, env := range found {
		severity, text := judge(ctx, env, binary)
		r.add("hook", severity, "%v: %s", env, text)
	}
}

func judge(ctx context.Context, env *hook.Environment, binary string) (Severity, string) {
	bypass, install := env.Bypass(), "run `langbox langbot install` with this path"
	switch present, current := env.Installed(binary); {
	case bypass != nil && bypass.Endpoint != nil:
		return judgeEndpoint(ctx, bypass.Endpoint)
	case bypass != nil:
		return Warning, "LangBot does not start the hook, because " + bypass.Reason
	case env.Cached():
		return Warning, "LangBot runs from a cache, where a hook does not last: " + hook.InstallAsTool
	case !present && env.Process != nil && env.Process.Runtime == hook.Langbox:
		return Warning, "the hook was lost, so LangBot uses langbox only until it restarts: " + install
	case !present:
		return Warning, "the hook is missing, so LangBot starts its own runtime " +
			"(an upgrade that rebuilds the environment removes the hook): " + install
	case !current:
		return Error, fmt.Sprintf("the hook is an older one, with which all chats share their files, "+
			"or starts a program other than %s: %s, and restart LangBot", binary, install)
	case env.Process == nil:
		return Info, "LangBot is not running. At its next start, LangBot starts " + binary
	case env.Process.Runtime == hook.Original:
		return Warning, "LangBot still uses its own runtime: restart LangBot"
	case env.Process.Runtime == hook.NoRuntime:
		return Warning, "LangBot has no Box runtime now: see LangBot's log, " +
			"and check that LangBot's user is in the group langbox"
	}
	return OK, "LangBot uses langbox"
}

func judgeEndpoint(ctx context.Context, endpoint *url.URL) (Severity, string) {
	const fix = "start langbox there, or clear box.runtime.endpoint to use the hook"
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request := &http.Request{URL: endpoint.JoinPath("healthz"), Header: http.Header{}, Close: true}
	response, err := new(http.Transport).RoundTrip(request.WithContext(ctx)) // It uses no proxy, and follows no redirect.
	if err != nil {
		return Warning, fmt.Sprintf("box.runtime.endpoint names %s, which does not answer (%v): %s", endpoint.Host, err, fix)
	}
	defer response.Body.Close()
	if response.Header.Get("Server") != "langbox" {
		return Warning, fmt.Sprintf("box.runtime.endpoint names %s, which is not langbox: %s", endpoint.Host, fix)
	}
	return OK, fmt.Sprintf("box.runtime.endpoint names %s, where langbox answers", endpoint.Host)
}
