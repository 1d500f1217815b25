package runtime

import "context"

func (w *Workspace) skillRoot(context.Context, string) (string, error) { return "", errNotManaged }
