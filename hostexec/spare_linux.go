package hostexec

import (
	"context"
	"errors"

	"langbox/box"
	"langbox/oci/local"
)

// Prepare implements [box.Preparer].
func (b *Backend) Prepare(ctx context.Context, plan *box.Plan) (box.Spare, error) {
	if b.resume == nil {
		return nil, errors.ErrUnsupported // a sandbox without an agent has nothing to start in advance
	}
	profile := readProfile()
	s, err := b.launch(ctx, plan)
	if err != nil {
		return nil, err
	}
	return spare{local.NewHostSpare(s.Sandbox, plan, func(context.Context) bool { return readProfile() == profile }), s}, nil
}

type spare struct {
	box.Spare
	sandbox *sandbox
}

func (s spare) Claim(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	if err := s.sandbox.paths.bind(plan); err != nil {
		return nil, err
	}
	if _, err := s.Spare.Claim(ctx, plan); err != nil {
		return nil, err
	}
	return s.sandbox, nil
}

func (s spare) Close(ctx context.Context) error {
	return errors.Join(s.Spare.Close(ctx), s.sandbox.paths.close())
}
