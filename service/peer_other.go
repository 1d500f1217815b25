//go:build !linux

package service

import (
	"errors"

	"langbox/box"
)

func peerOf(int) (box.User, error) {
	return box.User{}, errors.New("only on Linux does langbox serve a unix socket")
}
