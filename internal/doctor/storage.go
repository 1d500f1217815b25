package doctor

import (
	"context"

	"langbox/runtime"
)

func examineStorage(context.Context, *runtime.Runtime, *Report) {}
