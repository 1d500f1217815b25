package boxtest

import (
	"errors"
	"strconv"
	"time"

	"langbox/box"
)

// Both are bounded, so that a limit that fails does no harm.
const (
	hog      = `python3 -c "x = b'x' * (200 << 20); print('held')"`
	forkLoop = `import os, time
made = 0
try:
    while made < 100:
        if os.fork() == 0:
            time.sleep(300)
            os._exit(0)
        made += 1
except OSError:
    pass
print(made, flush=True)`
)

func (f *fixture) expectOutOfMemory(got result) {
	f.Helper()
	if got.stdout == "held" || got.Usage.LimitHit != box.Memory {
		f.Errorf("a hog gave %+v", got)
	}
}

var limitCases = []testCase{
	{"a sandbox reports what its backend does", always, func(f *fixture) {
		if got := f.box().Enforced(); got != f.abilities.Enforced {
			f.Errorf("the sandbox has %+v, and the backend %+v", got, f.abilities.Enforced)
		}
	}},
	{"memory kills the hog alone", limited, func(f *fixture) {
		f.shape.Limits.MemoryMB = 64
		got := f.run(hog)
		f.expectOutOfMemory(got)
		if got.Code != 137 || got.Usage.PeakMemory > 65<<20 {
			f.Errorf("got %+v", got)
		}
		if got := f.run("echo alive"); got.stdout != "alive" || got.Usage.LimitHit == box.Memory {
			f.Errorf("the next command gave %+v", got)
		}
	}},
	{"usage is the command's own", limited, func(f *fixture) {
		big, small := f.run(hog).Usage, f.run(":").Usage
		if !f.NoPeakMemory && big.PeakMemory < 200<<20 || f.NoPeakMemory && big.PeakMemory != 0 ||
			small.PeakMemory > 50<<20 || big.CPUTime <= small.CPUTime || small.CPUTime <= 0 {
			f.Errorf("a hog used %+v, and an empty command %+v", big, small)
		}
	}},
	{"a limit that one command hit is not reported for the next", limited, func(f *fixture) {
		f.shape.Limits.MemoryMB, f.shape.Limits.PIDs = 64, 16
		stopped := func() result {
			process := f.start(&box.Command{Script: ": > started; sleep 300"})
			f.awaitFile("started")
			f.check(process.Stop(0))
			return f.finish(process)
		}
		forks := func() result { return f.run("(for i in $(seq 20); do sleep 0.1 & done) 2>/dev/null; sleep 0.3") }
		for _, first := range []func() result{func() result { return f.run(hog) }, forks, stopped} {
			before := first()
			time.Sleep(50 * time.Millisecond) // lets the sandbox get ready for the next
			got := f.run("echo $(echo forked)")
			hit := got.Usage.LimitHit
			if got.stdout != "forked" || hit == box.Memory || hit == box.PIDs || got.Usage.PeakMemory > 32<<20 {
				f.Errorf("after %+v came %+v", before, got)
			}
		}
	}},
	{"a login profile is inside the limits", limited, func(f *fixture) {
		f.shape.Limits.MemoryMB = 64
		f.expect(`cat > ~/.profile <<'END'
for fd in 3 4 5 6 7 8 9; do (echo 0 >&$fd) 2>/dev/null && echo "descriptor $fd is open"; done
`+hog+"\nEND", "")
		got := f.run(":")
		f.expectOutOfMemory(got)
		if got.stdout != "" {
			f.Errorf("the profile said %q", got.stdout)
		}
	}},
	{"PIDs are capped, and a full session refuses more", limitsPIDs, func(f *fixture) {
		f.shape.Limits.PIDs = 16
		loop := box.Program("python3", "-c", forkLoop+"\nopen('full', 'w'); time.sleep(300)")
		process := f.start(loop)
		f.awaitFile("full")
		if _, err := f.box().Start(f.Context(), &box.Command{Script: ":", Dir: "/"}); !errors.Is(err, box.ErrCapacity) {
			f.Errorf("a command in a full session gave %v", err)
		}
		f.check(process.Stop(0))
		got := f.finish(process)
		made, _ := strconv.Atoi(got.stdout)
		if f.Backend.Traits().Remote {
			// A thread that the agent starts meanwhile counts too.
			if made < 8 || made > 15 {
				f.Errorf("a fork loop gave %+v, want at most 15 children", got)
			}
		} else if made != 15 || got.Usage.LimitHit != box.PIDs {
			f.Errorf("a fork loop gave %+v, want 15 children", got)
		}
		f.await("a PID is free again", func() bool {
			process, err := f.box().Start(f.Context(), &box.Command{Script: "echo alive", Dir: "/"})
			return err == nil && f.finish(process).stdout == "alive"
		})
	}},
	{"orphans are reaped", limitsPIDs, func(f *fixture) {
		f.shape.Limits.PIDs = 32
		f.expect("for i in $(seq 100); do (true &); sleep 0.005; done; echo done", "done")
	}},
	{"CPU is throttled", limited, func(f *fixture) {
		f.shape.Limits.CPUs = 0.1
		began := time.Now()
		got := f.run("timeout 1 sh -c 'while :; do :; done'")
		// A slow machine only lowers the share.
		if share := got.Usage.CPUTime.Seconds() / time.Since(began).Seconds(); share > 0.25 || got.Usage.LimitHit != box.CPU {
			f.Errorf("a busy loop got %.2f of a CPU: %+v", share, got)
		}
	}},
	{"a budget of its own may exceed the session's", limited, func(f *fixture) {
		f.shape.Limits.MemoryMB = 64
		f.expectFrom(&box.Command{Script: hog, Budget: &box.Limits{CPUs: 1, MemoryMB: 400, PIDs: 8}}, "held")
		f.expectOutOfMemory(f.run(hog))
	}},
	{"a budget of its own may be below the session's", limited, func(f *fixture) {
		f.expectOutOfMemory(f.finish(f.start(&box.Command{Script: hog, Budget: &box.Limits{CPUs: 1, MemoryMB: 64, PIDs: 8}})))
		f.expect(hog, "held")
	}},
}
