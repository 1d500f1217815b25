//go:build !linux

package service

import (
	"errors"

	"langbox/box"
)

func peerOf(int) (box.User, error) {
	return box.User{}, errors.New("langbox serves a unix socket only on Linux")
}
