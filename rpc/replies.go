package rpc

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"langbox/box"
)

// maxErrorLength is the length at which LangBot truncates a message.
const maxErrorLength = 4000

// exceptions are the names by which LangBot picks a Python exception.
var exceptions = map[box.Class]string{
	box.ErrInvalid:         "BoxValidationError",
	box.ErrForbidden:       "PermissionError",
	box.ErrNoSession:       "BoxSessionNotFoundError",
	box.ErrSessionConflict: "BoxSessionConflictError",
	box.ErrNoProcess:       "BoxManagedProcessNotFoundError",
	box.ErrProcessConflict: "BoxManagedProcessConflictError",
	box.ErrCapacity:        "BoxCapacityExceededError",
	box.ErrUnavailable:     "BoxBackendUnavailableError",
	box.ErrNotReady:        "BoxReadinessError",
	box.ErrNotAdmitted:     "BoxAdmissionError",
	box.ErrNotPrepared:     "BoxArtifactNotPreparedError",
	box.ErrShuttingDown:    "BoxRuntimeUnavailableError",
}

func exception(err error) string { return cmp.Or(exceptions[box.ClassOf(err)], "BoxError") }

// describe returns the message of a failed request. LangBot looks for "<Class>:" anywhere in the
// message, so a session id or a path must not be able to contain that pattern.
func describe(err error) string {
	return fmt.Sprintf("%s: %.*s", exception(err), maxErrorLength, strings.ReplaceAll(err.Error(), "Error:", "Error :"))
}

// none is an empty request or reply.
type none struct{}

// field returns a reply that has one field.
func field[T any](name string, value T) map[string]T { return map[string]T{name: value} }

// each converts a list. The result is never nil, because a list on the wire is never null.
func each[T, R any](items []T, convert func(T) R) []R {
	converted := make([]R, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// orNull returns nil for a zero value, which is null in JSON.
func orNull[T comparable](value T) *T {
	if value == *new(T) {
		return nil
	}
	return &value
}

// timestamp formats a time in microseconds, the precision of Python's datetime.
func timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000+00:00") }
