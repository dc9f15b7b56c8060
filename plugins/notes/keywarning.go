package notes

import (
	"context"

	"github.com/nexusd/nexusd/sdk"
)

// exportedKey is there from an export to the stored key until the owner is shown that key.
const exportedKey = "exported"

// markExported must not stop an export, which may be wanted because storage is full.
func markExported(ctx context.Context, needsKey bool) {
	op := sdk.Delete(exportedKey)
	if needsKey {
		op = sdk.Put(exportedKey, nil)
	}
	if _, err := sdk.Apply(ctx, op); err != nil {
		sdk.Log(ctx).Warn("cannot record whether an export needs the stored key", "error", err.Error())
	}
}

// warnOfKeyLoss speaks up before the move to an outside key deletes the only key that opens an export.
func warnOfKeyLoss(ctx context.Context, current, next settings) (string, error) {
	if current.IdentityFile != "" || next.IdentityFile == "" {
		return "", nil
	}
	exported, err := getOptional(ctx, exportedKey)
	if err != nil || exported.Version == 0 {
		return "", err
	}
	return `This deletes the stored key, which an earlier export needs. Save it first: "nexusd notes identity" prints it.`, nil
}
