// Package plugincmd is the user's end of plugins' commands, for nexusd and sdktest. It parses the command line by a
// plugin's declaration, prints what the plugin sends, and serves its requests for the files that the user named.
// It runs with the user's rights, and trusts nothing that a plugin sends.
package plugincmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Host is what the commands need of the program that has them.
type Host interface {
	// Run runs a command at its plugin, as hostcore.Instance.RunCommand does.
	Run(ctx context.Context, plugin string, start *pb.CommandStart, terminal hostcore.Terminal) error
	// ReadSecret reads a value from standard input. If there is none, its error is protocol.ErrNoValue.
	ReadSecret(cmd *cobra.Command, prompt string) (string, error)
	// ShowProgress draws a bar, which ClearProgress erases.
	ShowProgress(label string, done, total int64)
	ClearProgress()
}

// Commands returns a plugin's top-level commands. Where the plugin completes nothing, they use the program's sources.
func Commands(
	host Host, plugin string, declared []*pb.Command, sources map[string]cliutil.Names,
) ([]*cobra.Command, error) {
	if err := hostcore.CheckCommands(declared); err != nil {
		return nil, err
	}
	var top []*cobra.Command
	byName := map[string]*cobra.Command{}
	for _, d := range declared {
		group, word := hostcore.SplitCommand(d.GetName())
		cmd := cliutil.Group(word, d.GetSummary())
		cmd.Long, cmd.Example, cmd.Aliases = d.GetDescription(), d.GetExample(), d.GetAliases()
		if !hostcore.IsGroup(declared, d.GetName()) {
			(&command{Command: d, host: host, plugin: plugin}).setUp(cmd, sources)
		}
		byName[d.GetName()] = cmd
		if group == "" {
			top = append(top, cmd)
		} else {
			byName[group].AddCommand(cmd)
		}
	}
	return top, nil
}

// command is one that runs.
type command struct {
	*pb.Command
	host   Host
	plugin string
	values []*value // the arguments, and then the flags
}

func (c *command) setUp(cmd *cobra.Command, shared map[string]cliutil.Names) {
	sources := map[string]cliutil.Names{}
	maps.Copy(sources, shared)
	var minArgs, maxArgs int
	for _, p := range c.GetArguments() {
		c.values = append(c.values, newValue(p))
		c.addCompletion(sources, p.GetPlaceholder(), p)
		cmd.Use += " " + usageOf(p)
		maxArgs++
		if p.GetRepeated() {
			maxArgs = math.MaxInt
		}
		if !p.GetOptional() {
			minArgs++
		}
	}
	cmd.Args = cliutil.Args(minArgs, maxArgs)
	if n := len(c.values); n > 0 && c.values[n-1].GetType() == protocol.SecretName {
		cmd.Args = cliutil.SecretArgs(n)
	}
	for _, p := range c.GetFlags() {
		c.values = append(c.values, addFlag(cmd.Flags(), p))
		c.addCompletion(sources, "--"+p.GetName(), p)
	}
	cmd.RunE = c.run
	cliutil.Complete(cmd, sources)
}

func usageOf(argument *pb.Parameter) string {
	usage := argument.GetPlaceholder()
	if argument.GetRepeated() {
		usage += "..."
	}
	if argument.GetOptional() {
		return "[" + usage + "]"
	}
	return usage
}

func (c *command) addCompletion(sources map[string]cliutil.Names, key string, p *pb.Parameter) {
	if len(p.GetChoices()) > 0 {
		sources[key] = cliutil.OneOf(p.GetChoices()...)
	} else if p.GetCompletes() {
		sources[key] = func(ctx context.Context, _ []string) []string { return c.complete(ctx, p) }
	}
}

var errNotWhileCompleting = errors.New("a completion can only print a short list")

// complete asks the plugin for a parameter's values. Errors are dropped, since a shell's prompt cannot show them.
func (c *command) complete(ctx context.Context, p *pb.Parameter) []string {
	var words strings.Builder
	start := &pb.CommandStart{Command: c.GetName(), Complete: p.GetName(), ArgumentsJson: []byte("{}")}
	_ = c.host.Run(ctx, c.plugin, start, func(_ context.Context, output *pb.CommandOutput) (*pb.LocalReply, error) {
		if output.GetRequest() != nil || words.Len() > protocol.MaxCommandMessage {
			return nil, errNotWhileCompleting
		}
		words.Write(output.GetStdout())
		return nil, nil
	})
	return strings.Split(words.String(), "\n")
}

func (c *command) run(cmd *cobra.Command, args []string) error {
	for i, arg := range args {
		v := c.values[min(i, len(c.GetArguments())-1)]
		if err := v.add(arg); err != nil {
			return fmt.Errorf("invalid %s: %w", v.GetPlaceholder(), err)
		}
	}
	s := newSession(c.host, cmd)
	defer s.close()
	arguments := map[string]any{}
	for _, v := range c.values {
		if err := s.paths.allow(v); err != nil {
			return err
		}
		if v.items != nil && v.GetRepeated() {
			arguments[v.GetName()] = v.items
		} else if v.items != nil {
			arguments[v.GetName()] = v.items[0]
		}
	}
	start := &pb.CommandStart{
		Command: c.GetName(), ArgumentsJson: mcp.Encode(arguments), Json: cliutil.WantsJSON(cmd),
		TimeZone: zoneAround(time.Now()),
	}
	if proto.Size(start) > protocol.MaxCommandMessage/2 {
		return fmt.Errorf("the arguments may take %d KiB", protocol.MaxCommandMessage>>11)
	}
	return s.outcome(cmd.Context(), c.host.Run(cmd.Context(), c.plugin, start, s.take))
}

// zoneAround lists the offsets of now's zone. The plugin's machine may not know the zone by its name.
func zoneAround(now time.Time) (periods []*pb.UtcOffset) {
	last := now.AddDate(10, 0, 0)
	for at := now.AddDate(-30, 0, 0); !at.IsZero() && at.Before(last); {
		_, offset := at.Zone()
		periods = append(periods, &pb.UtcOffset{SinceUnix: at.Unix(), Seconds: int32(offset)})
		_, end := at.ZoneBounds()
		if !end.IsZero() && !end.After(at) { // package time miscounts the last day of a leap year that a rule governs
			end = at.Add(24 * time.Hour)
		}
		at = end
	}
	return periods
}

// readPart reads what is at hand, up to one part.
func readPart(ctx context.Context, r io.Reader) (*pb.LocalReply, error) {
	part := make([]byte, protocol.CommandPart)
	n, err := cliutil.Interruptible(ctx, func() (int, error) { return r.Read(part) })
	if errors.Is(err, io.EOF) {
		return &pb.LocalReply{Data: part[:n]}, nil
	}
	return &pb.LocalReply{Data: part[:n], More: true}, err
}
