package rpc

import (
	"cmp"
	"fmt"
	"strings"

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
