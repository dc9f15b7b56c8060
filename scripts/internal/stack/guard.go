//go:build linux

package stack

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/sdk"
)

const guardRole = "guard-plugin"

// The guards of InstallGuards. Each allows every call of the token that has its name.
const (
	GuardBefore = "before"
	GuardAfter  = "after"
)

func serveGuards([]string) error {
	p := sdk.New("bench")
	allow := func(context.Context, sdk.Call) (sdk.Verdict, error) { return sdk.Allow(), nil }
	sdk.AddGuard(p, sdk.Guard{Name: GuardBefore, Credentials: []string{GuardBefore}, Before: allow})
	sdk.AddGuard(p, sdk.Guard{Name: GuardAfter, Credentials: []string{GuardAfter}, After: allow})
	p.Serve()
	return nil
}

// InstallGuards installs this program as a plugin with two guards, neither of which watches Target's calls.
func (b *Broker) InstallGuards(ctx context.Context) error {
	launcher := b.Env.Path(guardRole)
	self, err := os.Executable()
	text := fmt.Appendf(nil, "#!/bin/sh\nexec '%s' %s\n", self, guardRole)
	if err := cmp.Or(err, os.WriteFile(launcher, text, 0o600)); err != nil {
		return err
	}
	return b.Manage(ctx, nil, "plugin", "install", launcher)
}

// GuardedTarget is Target with the token that one guard watches.
func (b *Broker) GuardedTarget(ctx context.Context, guard string) (load.Target, error) {
	var created struct{ Token string }
	err := b.Manage(ctx, &created, "token", "create", guard)
	target := b.target
	target.Token = created.Token
	return target, err
}

// CheckGuardRan fails if a guard has given no verdict.
func (b *Broker) CheckGuardRan(ctx context.Context, guard string) error {
	var records []struct{ Outcome string }
	err := b.Manage(ctx, &records, "audit", "--action", "guard."+guard, "--limit", "1")
	if err == nil && len(records) == 0 {
		err = fmt.Errorf("the guard %s has seen no call", guard)
	}
	return err
}
