// Package expect holds the few assertions that the tests share.
package expect

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"langbox/internal/proc"
)

// Timeout bounds every wait. It is long, so that no test depends on the machine's speed.
const Timeout = 2 * time.Minute

// NoError ends the test if err is not nil.
func NoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Equal compares deeply.
func Equal[T any](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if !reflect.DeepEqual(got, want) {
		tb.Errorf("%s: got %.600s, want %.600s", what, fmt.Sprintf("%#v", got), fmt.Sprintf("%#v", want))
	}
}

// Mentions expects text, or an error's, to hold every one of the parts.
func Mentions(tb testing.TB, text any, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(text), part) {
			tb.Errorf("%q is missing from: %.2000s", part, fmt.Sprint(text))
		}
	}
}

// Eventually waits until done reports true.
func Eventually(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	if !proc.Await(Timeout, done) {
		tb.Fatalf("gave up waiting until %s", what)
	}
}
