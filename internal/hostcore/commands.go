package hostcore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/termtext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

var (
	placeholderPattern = lazyregexp.New(`^[A-Z][A-Z0-9_=:-]{0,31}$`)
	valueNamePattern   = lazyregexp.New(`^([a-z][a-z0-9-]{0,31}|[A-Z][A-Z0-9_=:-]{0,31})?$`)
	shorthandPattern   = lazyregexp.New(`^[a-gi-zA-Z]?$`) // -h is help
	// Every command has the first four. The variables of the others hold the broker's secrets.
	reservedFlags = []string{
		"help", "version", "json", "data-dir", "broker", "auth-token", "backup-passphrase", "oidc-client-secret",
	}
)

// PathKind returns FILE or DIR for a parameter that names something on the user's machine, and otherwise "".
func PathKind(p *pb.Parameter) string {
	switch p.GetType() {
	case protocol.InputFile, protocol.OutputFile:
		return "FILE"
	case protocol.InputDir, protocol.OutputDir:
		return "DIR"
	}
	return ""
}

// SplitCommand returns the name of a command's group, or "" at the top, and the command's last word.
func SplitCommand(name string) (group, word string) {
	at := strings.LastIndex(name, " ")
	return name[:max(at, 0)], name[at+1:]
}

// IsGroup reports whether any of the commands lies below the one of this name.
func IsGroup(commands []*pb.Command, name string) bool {
	return slices.ContainsFunc(commands, func(c *pb.Command) bool { return strings.HasPrefix(c.GetName(), name+" ") })
}

// TopLevelNames lists the words, aliases too, that the commands take after "nexusd".
func TopLevelNames(commands []*pb.Command) (names []string) {
	for _, c := range commands {
		if !strings.Contains(c.GetName(), " ") {
			names = append(append(names, c.GetName()), c.GetAliases()...)
		}
	}
	return names
}

// CheckCommands checks one plugin's commands. The command line trusts nothing else about them.
func CheckCommands(commands []*pb.Command) error {
	if len(commands) > maxDeclared {
		return fmt.Errorf("it may have %d commands", maxDeclared)
	}
	groups := map[string]bool{"": true}
	taken := map[[2]string]bool{}
	for _, c := range commands {
		group, word := SplitCommand(c.GetName())
		if !groups[group] || strings.HasPrefix(c.GetName(), " ") {
			return fmt.Errorf("the command %.100q must follow its group, which has no arguments or flags", c.GetName())
		}
		for _, word := range append([]string{word}, c.GetAliases()...) {
			if !ValidName(word) || taken[[2]string{group, word}] {
				return fmt.Errorf("the command %.100q needs a name and aliases of its own, "+
					"each a small letter and up to 31 more, digits or hyphens", c.GetName())
			}
			taken[[2]string{group, word}] = true
		}
		groups[c.GetName()] = len(c.GetArguments())+len(c.GetFlags()) == 0
		if err := checkCommand(c); err != nil {
			return fmt.Errorf("the command %q: %w", c.GetName(), err)
		}
	}
	return nil
}

func checkCommand(c *pb.Command) error {
	if c.GetSummary() == "" || !isOneLine(c.GetSummary()) || !isPrintable(c.GetDescription()+c.GetExample()) {
		return errors.New("it needs a summary of one line, and its help can have no control characters")
	}
	taken := map[string]bool{}
	for i, p := range slices.Concat(c.GetArguments(), c.GetFlags()) {
		if !ValidName(p.GetName()) || taken[p.GetName()] || taken["-"+p.GetShorthand()] {
			return fmt.Errorf("%.64q needs a name and a shorthand of its own, of small letters, digits and hyphens",
				p.GetName())
		}
		taken[p.GetName()] = true
		taken["-"+p.GetShorthand()] = p.GetShorthand() != ""
		err := checkFlag(p)
		if i < len(c.GetArguments()) {
			err = checkArgument(c.GetArguments(), i)
		}
		if err == nil {
			err = checkValues(p)
		}
		if err != nil {
			return fmt.Errorf("%s %w", p.GetName(), err)
		}
	}
	return nil
}

func isPrintable(text string) bool {
	return termtext.Printable(text) == text && !strings.Contains(text, "\r")
}

func isOneLine(text string) bool { return isPrintable(text) && !strings.ContainsAny(text, "\n\t") }

func checkArgument(arguments []*pb.Parameter, i int) error {
	p := arguments[i]
	last := i == len(arguments)-1
	switch kind := PathKind(p); {
	case !placeholderPattern.MatchString(p.GetPlaceholder()):
		return errors.New("needs a placeholder in capitals")
	case kind != "" && !strings.HasSuffix("_"+p.GetPlaceholder(), "_"+kind): // so that users know what they hand over
		return fmt.Errorf("needs the placeholder %s, or one that ends in _%[1]s", kind)
	case !last && (p.GetRepeated() || p.GetOptional() && !arguments[i+1].GetOptional()):
		return errors.New("is out of order: optional arguments follow the others, and only the last can repeat")
	case p.GetType() == protocol.SecretName && (!last || p.GetRepeated() || p.GetOptional()):
		return errors.New("names a secret, so it must be the last argument, and given once")
	}
	return nil
}

func checkFlag(p *pb.Parameter) error {
	switch {
	case slices.Contains(reservedFlags, p.GetName()):
		return errors.New("is a flag of nexusd itself")
	case !shorthandPattern.MatchString(p.GetShorthand()):
		return errors.New("needs one letter other than h as its shorthand")
	case !valueNamePattern.MatchString(p.GetPlaceholder()) || !isOneLine(p.GetHelp()):
		return errors.New("needs one word as its placeholder, and one line as its help")
	case p.GetType() == protocol.SecretName:
		return errors.New("cannot name a secret; only an argument can")
	}
	return nil
}

func checkValues(p *pb.Parameter) error {
	if _, err := ParseValue(p, ""); errors.Is(err, errUnknownType) {
		return err
	}
	values := p.GetChoices()
	if p.GetDefaultValue() != "" {
		if p.GetRepeated() {
			return errors.New("repeats, so it can have no default")
		}
		values = append(slices.Clone(values), p.GetDefaultValue())
	}
	if len(values) > 0 && PathKind(p) != "" {
		return errors.New("is a path, which only the user can name, so it can have no default or choices")
	}
	for _, value := range values {
		if _, err := ParseValue(p, value); err != nil || !isOneLine(value) {
			return fmt.Errorf("cannot have the value %.64q", value)
		}
	}
	return nil
}

var errUnknownType = errors.New("has an unknown type")

// ParseValue turns what was typed for a parameter into its value in JSON.
func ParseValue(p *pb.Parameter, text string) (any, error) {
	value, err := parseAs(p.GetType(), text)
	if err == nil && len(p.GetChoices()) > 0 && !slices.Contains(p.GetChoices(), text) {
		err = fmt.Errorf("it must be one of: %s", strings.Join(p.GetChoices(), ", "))
	}
	return value, err
}

func parseAs(kind, text string) (any, error) {
	switch kind {
	case protocol.String, protocol.SecretName:
		if !utf8.ValidString(text) {
			return nil, errors.New("it must be text in UTF-8")
		}
		return text, nil
	case protocol.InputFile, protocol.OutputFile, protocol.InputDir, protocol.OutputDir:
		if text == "" {
			return nil, errors.New("a path cannot be empty")
		}
		return text, nil
	case protocol.Boolean:
		return strconv.ParseBool(text)
	case protocol.Integer:
		return strconv.ParseInt(text, 0, 64)
	case protocol.Unsigned:
		return strconv.ParseUint(text, 0, 64)
	case protocol.Number:
		number, err := strconv.ParseFloat(text, 64)
		if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
			return nil, errors.New("it must be a number")
		}
		return number, nil
	case protocol.Duration:
		length, err := time.ParseDuration(text)
		return length.Seconds(), err
	}
	return nil, errUnknownType
}

// Command returns the command that start asks for.
func (d *Declaration) Command(start *pb.CommandStart) (*pb.Command, error) {
	completes := func(p *pb.Parameter) bool { return p.GetCompletes() && p.GetName() == start.GetComplete() }
	for _, c := range d.GetCommands() {
		if c.GetName() != start.GetCommand() || IsGroup(d.GetCommands(), c.GetName()) {
			continue
		}
		// A plugin that knows nothing of completion would run the command.
		if start.GetComplete() != "" && !slices.ContainsFunc(slices.Concat(c.GetArguments(), c.GetFlags()), completes) {
			return nil, fault.New(fault.NotFound, "The command does not complete %.64q.", start.GetComplete())
		}
		return c, nil
	}
	return nil, fault.New(fault.NotFound, "The plugin %s has no command %.100q.", d.GetName(), start.GetCommand())
}

// CommandFor is Command, if the caller may run it.
func (d *Declaration) CommandFor(caller Caller, start *pb.CommandStart) (*pb.Command, error) {
	c, err := d.Command(start)
	if err != nil {
		return nil, err
	}
	return c, d.admit(caller, c.GetMembers(), !c.GetReadOnly() && !c.GetOnlyReads() && start.GetComplete() == "")
}

// Terminal is the user's end of a command. It takes each output, and returns the reply if that is a request.
type Terminal func(context.Context, *pb.CommandOutput) (*pb.LocalReply, error)

// RunCommand runs a command until it ends, or has sent its exit to terminal.
func (in *Instance) RunCommand(ctx context.Context, caller Caller, start *pb.CommandStart, terminal Terminal) error {
	if _, err := in.CommandFor(caller, start); err != nil {
		return err
	}
	return in.withHandle(ctx, caller, func(ctx context.Context, described *pb.Caller) error {
		stream, err := in.client.RunCommand(ctx)
		if err != nil {
			return err
		}
		start.Caller = described
		// If a Send fails, Recv says why.
		_ = stream.Send(&pb.CommandInput{Input: &pb.CommandInput_Start{Start: start}})
		for {
			output, err := stream.Recv()
			switch {
			case errors.Is(err, io.EOF):
				return nil
			case err != nil:
				return err
			case proto.Size(output) > protocol.MaxCommandMessage:
				return fault.New(fault.InvalidResult, "The plugin %s sent a message of over %d MiB.", in.GetName(),
					protocol.MaxCommandMessage>>20)
			}
			reply, err := terminal(ctx, output)
			if err != nil || output.GetExit() != nil {
				return err
			}
			if output.GetRequest() != nil {
				_ = stream.Send(&pb.CommandInput{Input: &pb.CommandInput_Reply{Reply: reply}})
			}
		}
	})
}
