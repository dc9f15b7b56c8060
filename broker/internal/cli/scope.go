package cli

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
)

// never is the value of --expires for no expiry.
const never = "never"

const editHelp = `Only what you give changes, at once, and the secret stays. --node and --tool replace their lists;
--permission adds and --without removes. To lift a limit: --all-nodes, --all-tools, --read-only=false,
--approve=false or --expires never.`

// scopeFlags are those of the commands that make or edit a credential.
type scopeFlags struct {
	authz.ScopeSpec
	without            []string
	expires            string
	allNodes, allTools bool
}

func (f *scopeFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.Nodes, "node", nil,
		"allow only this `node`: an id, a name or tag:NAME; plugins then need --permission or --tool (repeatable)")
	flags.StringSliceVar(&f.Tools, "tool", nil,
		"allow only this tool, or a `pattern` such as 'read_*'; '!wipe' excludes (repeatable)")
	flags.BoolVar(&f.ReadOnly, "read-only", false, "allow only tools that their node marks as read-only")
	flags.BoolVar(&f.Approve, "approve", false, `hold each destructive call until "nexusd approval allow"`)
	flags.StringSliceVar(&f.Permissions, "permission", nil,
		"grant a plugin's permission, as `PLUGIN.NAME`, such as recall.read or recall.write (repeatable)")
	flags.StringSliceVar(&f.without, "without", nil,
		"withhold a `permission` that it has or would get unasked, such as notes.private (repeatable)")
	flags.StringVar(&f.expires, "expires", "",
		"`when` it ends: after 12h or 30d, at a date such as 2030-01-31, or never")
}

func (f *scopeFlags) addForEdit(cmd *cobra.Command) {
	f.add(cmd)
	cmd.Flags().BoolVar(&f.allNodes, "all-nodes", false, "allow every node again")
	cmd.Flags().BoolVar(&f.allTools, "all-tools", false, "allow every tool again")
	cmd.MarkFlagsMutuallyExclusive("node", "all-nodes")
	cmd.MarkFlagsMutuallyExclusive("tool", "all-tools")
}

// read checks the flags, and returns the expiry.
func (f *scopeFlags) read(cmd *cobra.Command) (time.Time, error) {
	// An unset shell variable must not turn into a credential for everything.
	for flag, empty := range map[string]bool{
		"node": len(f.Nodes) == 0, "tool": len(f.Tools) == 0, "without": len(f.without) == 0,
		"expires": f.expires == "",
	} {
		if empty && cmd.Flags().Changed(flag) {
			return time.Time{}, fmt.Errorf("--%s is empty; give it a value, or leave it out", flag)
		}
	}
	if strings.EqualFold(f.expires, never) {
		return time.Time{}, nil
	}
	return parseTime("--expires", f.expires, ahead)
}

func (f *scopeFlags) change(cmd *cobra.Command) (admin.ScopeChange, error) {
	expires, err := f.read(cmd)
	change := admin.ScopeChange{
		Nodes: f.Nodes, AllNodes: f.allNodes, Tools: f.Tools, AllTools: f.allTools, Permissions: f.Permissions,
		Without: f.without, ExpiresAt: expires, NeverExpires: strings.EqualFold(f.expires, never),
	}
	if cmd.Flags().Changed("read-only") {
		change.ReadOnly = &f.ReadOnly
	}
	if cmd.Flags().Changed("approve") {
		change.Approve = &f.Approve
	}
	if err == nil && change.IsZero() {
		err = errors.New("no flag says what to change; see " + cmd.CommandPath() + " --help")
	}
	return change, err
}
