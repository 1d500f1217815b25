package service

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"

	"langbox/box"
)

// reloaded is the body that reports a reload's success. Any other is the reason for its failure.
const reloaded = "ok"

// A Host is the daemon that has the socket.
type Host struct {
	Version  string
	Settings Settings
	Reload   func() error // returns when the operator's file is in force
}

// Settings describe the operator's file as the daemon has applied it.
type Settings struct {
	File     string            `json:"file"`
	Sections map[string]string `json:"sections"` // see [configfile.Operator]
}

// Reload makes the daemon apply the operator's file, and returns when the file is in force.
func (s Socket) Reload(ctx context.Context) error {
	response, err := s.send(ctx, http.MethodPost, address(pathReload, nil), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch outcome, _ := io.ReadAll(response.Body); string(outcome) {
	case reloaded:
		return nil
	case "":
		return errClosed
	default:
		return daemonError(string(outcome))
	}
}

func (h *Host) serveReload(w http.ResponseWriter, _ *http.Request, user box.User) error {
	if !sees(user.UID, os.Geteuid()) {
		return box.ErrForbidden.Errorf("only root and the daemon's user may reload: use sudo")
	}
	conn, _, err := http.NewResponseController(w).Hijack() // The connection must outlast the reload of its server.
	if err != nil {
		return err
	}
	defer conn.Close()
	fmt.Fprint(conn, "HTTP/1.0 200 OK\r\n\r\n")
	if err := h.Reload(); err != nil {
		fmt.Fprint(conn, err)
	} else {
		fmt.Fprint(conn, reloaded)
	}
	return nil
}
