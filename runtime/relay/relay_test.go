package relay

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
)

// A fakeProcess is a process that the test controls. Its pipes have no buffer, so back-pressure shows at once.
type fakeProcess struct {
	*testing.T
	*Process
	hears  *bufio.Reader
	says   *io.PipeWriter
	finish func()
}

type fakePipes struct {
	box.Process
	stdin          io.WriteCloser
	stdout, stderr io.Reader
	stop           func()
}

func (p *fakePipes) Stdin() io.WriteCloser     { return p.stdin }
func (p *fakePipes) Stdout() io.Reader         { return p.stdout }
func (p *fakePipes) Stderr() io.Reader         { return p.stderr }
func (p *fakePipes) Wait() (box.Result, error) { return box.Result{}, nil }
func (p *fakePipes) Stop(time.Duration) error  { p.stop(); return nil }
func (p *fakePipes) Release()                  { _ = p.stdin.Close() }

func newFakeProcess(t *testing.T) *fakeProcess {
	hears, stdin := io.Pipe()
	stdout, says := io.Pipe()
	stderr, complains := io.Pipe()
	finish := func() { _, _ = says.Close(), complains.Close() }
	pipes := &fakePipes{stdin: stdin, stdout: stdout, stderr: stderr, stop: finish}
	process := Past{SpillDir: t.TempDir()}.Supervise(pipes, box.Limits{})
	t.Cleanup(func() { expect.NoError(t, process.Stop(0)) })
	return &fakeProcess{t, process, bufio.NewReader(hears), says, finish}
}

func (p *fakeProcess) say(lines ...string) {
	go func() { _, _ = io.WriteString(p.says, strings.Join(lines, "\n")+"\n") }()
}

func (p *fakeProcess) hear() string {
	line, err := p.hears.ReadString('\n')
	expect.NoError(p, err)
	return strings.TrimSuffix(line, "\n")
}

type client struct {
	*Attachment
	lines chan string
}

func (p *fakeProcess) attach() client {
	ctx, cancel := context.WithCancel(p.Context())
	lines := make(chan string)
	attachment, err := p.Attach(false, func(line []byte) error {
		select {
		case lines <- string(line):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	expect.NoError(p, err)
	context.AfterFunc(attachment.Context(), cancel)
	return client{attachment, lines}
}

// ask sends a request, and returns it as the process heard it.
func (p *fakeProcess) ask(c client, request string) string {
	expect.NoError(p, c.Send(strings.NewReader(request)))
	return p.hear()
}

func TestTheMessageOfAClientThatLeavesAtOnceArrives(t *testing.T) {
	p := newFakeProcess(t)
	c := p.attach()
	expect.NoError(t, c.Send(strings.NewReader("{}")))
	c.Close()
	expect.Equal(t, "the message", p.hear(), "{}")
}

func TestLinesArriveWholeAndInOrderHoweverTheyAreWritten(t *testing.T) {
	p, r := newFakeProcess(t), rand.New(rand.NewPCG(5, 6))
	var want []string
	var stream []byte
	for i := range 200 {
		want = append(want, fmt.Sprintf(`{"n":%d,"s":"%s"}`, i, strings.Repeat("汉", r.IntN(1<<r.IntN(17)))))
		stream = append(append(stream, want[i]...), []string{"\n", "\r\n", "\n\n \n"}[r.IntN(3)]...)
	}
	go func() {
		for len(stream) > 0 {
			n, _ := p.says.Write(stream[:min(len(stream), 1+r.IntN(100_000))])
			stream = stream[n:]
		}
		_, _ = io.WriteString(p.says, "last \xff words")
		p.finish()
	}()
	c := p.attach()
	for i, line := range append(want, "last \uFFFD words") {
		expect.Equal(t, fmt.Sprint("line ", i), <-c.lines, line)
	}
	<-c.Context().Done()
	expect.Equal(t, "why the attachment ended", context.Cause(c.Context()), ErrExited)
}

func TestAMessageGoesInAsOneLine(t *testing.T) {
	p := newFakeProcess(t)
	expect.Equal(t, "what was heard", p.ask(p.attach(), "{\r\n\"a\": \"b\\n\"\n}\n"), `{  "a": "b\n" }`)
}

func TestEachClientGetsOnlyItsOwnReplies(t *testing.T) {
	const request = `{"id":0,"method":"initialize"}`
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {2}} {
		p := newFakeProcess(t)
		var c client
		var replies []string
		for i := range 3 {
			if i > 0 {
				c.Close()
			}
			c = p.attach()
			heard := p.ask(c, request)
			replies = append(replies, strings.Replace(heard, `"method":"initialize"`, fmt.Sprintf(`"result":%d`, i), 1))
		}
		var said []string
		for _, i := range order {
			said = append(said, replies[i])
		}
		p.say(append(said, `{"id":0,"method":"ping"}`)...)
		expect.Equal(t, "the reply", <-c.lines, `{"id":0,"result":2}`)
		expect.Equal(t, "the server's own request", <-c.lines, `{"id":0,"method":"ping"}`)
	}
}

func TestACancellationFollowsItsRequest(t *testing.T) {
	p := newFakeProcess(t)
	first := p.attach()
	p.ask(first, `{"id":1,"method":"slow"}`)
	first.Close()
	second := p.attach()
	expect.Equal(t, "the request", p.ask(second, `{"id":1,"method":"slow"}`), `{"id":"langbox-1-31","method":"slow"}`)
	const notice = `{"method":"notifications/cancelled","params":{"reason":"x","requestId":%s}}`
	expect.Equal(t, "its cancellation", p.ask(second, fmt.Sprintf(notice, "1")), fmt.Sprintf(notice, `"langbox-1-31"`))
	for _, other := range []string{fmt.Sprintf(notice, "2"), `{"method":"notifications/cancelled"}`} {
		expect.Equal(t, "another", p.ask(second, other), other)
	}
}

func TestInputForABusyProcessIsQueuedUpToALimit(t *testing.T) {
	p := newFakeProcess(t)
	c := p.attach()
	line := strings.Repeat("x", maxQueuedBytes/4-1)
	for range 4 {
		expect.NoError(t, c.Send(strings.NewReader(line)))
	}
	time.AfterFunc(20*time.Millisecond, c.Close)
	expect.Equal(t, "one more, until its sender leaves", c.Send(strings.NewReader(line)), context.Canceled)
	for range 4 {
		expect.Equal(t, "the length heard", len(p.hear()), len(line))
	}
}

func TestLinesWaitForAClientAndClientsForTheirTurn(t *testing.T) {
	p := newFakeProcess(t)
	p.say(`{"method":"early"}`)
	first := p.attach()
	expect.Equal(t, "what waited", <-first.lines, `{"method":"early"}`)

	impatient := p.attach()
	expect.NoError(t, impatient.Send(strings.NewReader("never to be heard")))
	impatient.Close()
	expect.NoError(t, p.attach().Send(strings.NewReader("second")))
	expect.Equal(t, "what was heard first", p.ask(first, "first"), "first")
	first.Close()
	expect.Equal(t, "what was heard next", p.hear(), "second")
	expect.Eventually(t, "nobody waits", func() bool {
		return p.places.TryAcquire(maxWaiting)
	})
	p.places.Release(maxWaiting)

	for range maxWaiting {
		p.attach()
	}
	_, err := p.Attach(false, nil)
	expect.Equal(t, "the class of one too many", box.ClassOf(err), box.ErrCapacity)
}

func TestWhatIsTooLargeIsAnsweredWithAnError(t *testing.T) {
	p := newFakeProcess(t)
	c := p.attach()
	sized := func(size int, tail string) string {
		return `{"x":"` + strings.Repeat("x", size-len(`{"x":"",}`)-len(tail)) + `",` + tail + "}"
	}
	p.say(sized(maxReply, `"id":1`), sized(maxReply+1, `"id":"two"`), sized(5*maxReply, `"method":"log"`), sized(2*maxReply, `"id":3,"method":"ask"`), "{}")
	expect.Equal(t, "the size of the largest that fits", len(<-c.lines), maxReply)
	expect.Mentions(t, <-c.lines, `"id":"two"`, `"error"`, "1048577 bytes exceeds")
	expect.Mentions(t, p.hear(), `"id":3`, `"error"`)
	expect.Equal(t, "the next line", <-c.lines, "{}")
	expect.Mentions(t, p.State().StderrPreview, "5242880 bytes exceeds")
}

func TestAClientThatDoesNotReadCannotHoldUpAStop(t *testing.T) {
	p := newFakeProcess(t)
	c := p.attach()
	p.ask(c, "{}")
	_, err := io.WriteString(p.says, "one\ntwo\n")
	expect.NoError(t, err)
	expect.NoError(t, p.Stop(0))
	expect.Equal(t, "it is running", p.State().Running, false)
}

func TestTheRequestTableIsBounded(t *testing.T) {
	var l requestTable
	for i := range 3 * maxOpenCalls {
		l.open(nil, fmt.Append(nil, i))
	}
	expect.Equal(t, "the calls kept", len(l.calls), maxOpenCalls)
	l.open(&Attachment{}, []byte(`"é"`))
	_, theirs := l.resolve(nil, []byte(`"\u00e9"`), true)
	expect.Equal(t, "another's reply, spelt differently, is passed on", theirs, false)
}

func TestLongLinesDoNotWaitInMemory(t *testing.T) {
	const count = 100
	long := `{"method":"m","params":"` + strings.Repeat("x", maxReply-100)
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	for name, c := range map[string]struct {
		ending   string
		attached bool
	}{"no end": {"", true}, "no client": {"\"}\n", false}, "no reader": {"\"}\n", true}} {
		t.Run(name, func(t *testing.T) {
			before := heap()
			for range count {
				p := newFakeProcess(t)
				if c.attached {
					p.attach()
				}
				_, err := io.WriteString(p.says, long+c.ending)
				expect.NoError(t, err)
			}
			if grown := heap() - before; grown > count*maxReply/2 {
				t.Errorf("%d processes hold %d MB", count, grown>>20)
			}
		})
	}
}

func TestUnfinishedLinesDoNotHoldUpAnotherProcess(t *testing.T) {
	long := strings.Repeat("x", 3*readSize)
	for range 20 {
		p := newFakeProcess(t)
		p.attach()
		_, err := io.WriteString(p.says, long)
		expect.NoError(t, err)
	}
	p := newFakeProcess(t)
	p.say(long)
	expect.Equal(t, "the length", len(<-p.attach().lines), len(long))
}
