package main

import (
	"errors"
	"log/slog"
	"os"
	"slices"

	"github.com/urfave/cli/v3"

	"langbox/daemon/configfile"
)

// loadOperator reads the operator's file. If this user may not read the machine's file, a command that runs no
// client's code goes on with the default settings. A daemon does not, because it would ignore the operator's rules.
func loadOperator(cmd *cli.Command, log *slog.Logger) (*configfile.Operator, error) {
	operator, err := configfile.LoadOperator(cmd.String("operator-config"))
	if !errors.Is(err, configfile.ErrUnreadable) || !slices.Contains([]string{"run", "doctor", "sweep"}, cmd.Name) {
		return operator, err
	}
	log.Warn("this user cannot read the operator's file, so the default settings apply", "file", configfile.OperatorPath)
	if operator, err = configfile.LoadOperator(os.DevNull); err != nil {
		return nil, err
	}
	operator.Unreadable = true
	return operator, nil
}
