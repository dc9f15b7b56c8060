package sdk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/internal/termtext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Command describes a command of nexusd.
type Command struct {
	// Name is the words after "nexusd". For one of several words, add its group first.
	Name string
	// Summary is one line. Description, if set, replaces it in the command's own help.
	Summary, Description, Example string
	// Aliases are other spellings of the last word.
	Aliases []string
	// ReadOnly promises that the command changes nothing and reveals no secret. Any other is audited.
	ReadOnly bool
	// Members lets members run it too, if they have PLUGIN.write or the plugin is PerUser. PLUGIN.read is enough for
	// one that is ReadOnly, or that OnlyReads.
	Members bool
	// OnlyReads is for a command that changes nothing, but reveals enough to be audited, such as an export.
	OnlyReads bool
	// Complete lists values for the shell, by an argument's placeholder, such as "ITEM", or a flag, such as "--list".
	Complete Completions
}

// Completions lists the possible values of arguments and flags. Commands can share one.
type Completions map[string]func(context.Context) ([]string, error)

// NameOrID is for a completion. It returns the id if the name would need quoting, since no such word is offered.
func NameOrID(name, id string) string {
	if termtext.PlainWord.MatchString(name) {
		return name
	}
	return id
}

// SecretName is the type of a last argument that names a secret, whose value comes from Terminal.ReadSecret.
// nexusd refuses NAME=VALUE or a further argument, without repeating it or sending it on.
type SecretName string

type command struct {
	run      func(ctx context.Context, t *Terminal, arguments []byte) error
	complete Completions // by the parameter's name
}

// AddCommandGroup adds a command that only holds others.
func (p *Plugin) AddCommandGroup(name, summary string) {
	p.manifest.Commands = append(p.manifest.Commands, &pb.Command{Name: name, Summary: summary})
}

// AddCommand adds a command of nexusd. Its handler runs in the plugin, for an admin or a member, and reaches the user
// through the Terminal. Its error is printed, and makes the exit status 1.
//
// In is a struct. A field tagged arg:"NAME" is an argument; "[NAME]" is optional, and a slice repeats. A field tagged
// flag:"name" or flag:"name,n" is a flag, which the tags help and value describe. Both take the tags default and
// choices. A field is a string, bool, number, time.Duration, SecretName, InputFile, OutputFile, InputDir or OutputDir,
// or a slice of one. A pointer or slice is nil unless the user gave it.
func AddCommand[In any](p *Plugin, c Command, handler func(context.Context, *Terminal, In) error) {
	declared := &pb.Command{
		Name: c.Name, Summary: c.Summary, Description: c.Description, Example: c.Example, Aliases: c.Aliases,
		ReadOnly: c.ReadOnly, Members: c.Members, OnlyReads: c.OnlyReads,
	}
	added := &command{complete: Completions{}}
	fields := map[string][]int{}
	if reflect.TypeFor[In]().Kind() != reflect.Struct {
		panic("sdk: the input of the command " + c.Name + " must be a struct")
	}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[In]()) {
		if field.Anonymous || !field.IsExported() {
			continue
		}
		parameter, isFlag, err := parameterOf(field)
		panicIf(err, "the field "+field.Name+" of the command "+c.Name)
		source := c.Complete[parameter.Placeholder]
		if isFlag {
			source = c.Complete["--"+parameter.Name]
			declared.Flags = append(declared.Flags, parameter)
		} else {
			declared.Arguments = append(declared.Arguments, parameter)
		}
		parameter.Completes = source != nil
		added.complete[parameter.Name] = source
		fields[parameter.Name] = field.Index
	}
	added.run = func(ctx context.Context, t *Terminal, arguments []byte) error {
		var in In
		if err := setFields(reflect.ValueOf(&in).Elem(), fields, arguments); err != nil {
			return err
		}
		return handler(ctx, t, in)
	}
	p.manifest.Commands = append(p.manifest.Commands, declared)
	if p.commands == nil {
		p.commands = map[string]*command{}
	}
	p.commands[c.Name] = added
}

// Show returns the handler of a command that gets one answer and prints it: as JSON with --json, or else through text.
func Show[In, Out any](
	get func(context.Context, In) (Out, error), text func(*Terminal, Out),
) func(context.Context, *Terminal, In) error {
	return func(ctx context.Context, t *Terminal, in In) error {
		out, err := get(ctx, in)
		if err != nil {
			return err
		}
		return t.Print(&out, func() { text(t, out) })
	}
}

// Exit is the error of a command that has already printed why it fails. It is the exit status, up to 125.
type Exit int

func (e Exit) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

func parameterOf(field reflect.StructField) (p *pb.Parameter, isFlag bool, err error) {
	p = &pb.Parameter{
		Type: parameterType(itemType(field.Type)), Repeated: field.Type.Kind() == reflect.Slice,
		Help: field.Tag.Get("help"), Placeholder: field.Tag.Get("value"), DefaultValue: field.Tag.Get("default"),
	}
	if choices := field.Tag.Get("choices"); choices != "" {
		p.Choices = strings.Split(choices, ",")
	}
	flag, isFlag := field.Tag.Lookup("flag")
	usage, isArgument := field.Tag.Lookup("arg")
	switch {
	case isFlag == isArgument:
		return nil, false, errors.New(`it needs either the tag arg:"NAME" or flag:"name"`)
	case p.Type == "":
		return nil, false, fmt.Errorf("a command takes no %s", field.Type)
	case isFlag:
		p.Name, p.Shorthand, _ = strings.Cut(flag, ",")
	default:
		p.Name = strings.ToLower(strings.ReplaceAll(field.Name, "_", "-"))
		p.Placeholder = strings.Trim(usage, "[].")
		p.Optional = strings.HasPrefix(usage, "[")
	}
	return p, isFlag, nil
}

func itemType(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Slice || t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

func parameterType(t reflect.Type) string {
	switch zero := reflect.Zero(t); zero.Interface().(type) {
	case SecretName:
		return protocol.SecretName
	case InputFile:
		return protocol.InputFile
	case OutputFile:
		return protocol.OutputFile
	case InputDir:
		return protocol.InputDir
	case OutputDir:
		return protocol.OutputDir
	case time.Duration:
		return protocol.Duration
	default:
		switch {
		case t.Kind() == reflect.String:
			return protocol.String
		case t.Kind() == reflect.Bool:
			return protocol.Boolean
		case zero.CanInt():
			return protocol.Integer
		case zero.CanUint():
			return protocol.Unsigned
		case zero.CanFloat():
			return protocol.Number
		}
	}
	return ""
}

func setFields(in reflect.Value, fields map[string][]int, arguments []byte) error {
	var values map[string]json.RawMessage
	if err := json.Unmarshal(arguments, &values); err != nil {
		return Invalidf("The command's arguments are not a JSON object.")
	}
	for name, value := range values {
		if fields[name] == nil {
			return Invalidf("The running plugin's command does not take %.64q. Restart the broker, if nexusd "+
				"has been upgraded.", name)
		}
		field := in.FieldByIndex(fields[name])
		if itemType(field.Type()) == reflect.TypeFor[time.Duration]() {
			value = toNanoseconds(value)
		}
		if json.Unmarshal(value, field.Addr().Interface()) != nil {
			return Invalidf("The value of %s is out of range, or of another type.", name)
		}
	}
	return nil
}

// toNanoseconds converts a number of seconds, or a list of them.
func toNanoseconds(seconds json.RawMessage) json.RawMessage {
	var one float64
	var list []json.RawMessage
	if json.Unmarshal(seconds, &one) == nil {
		return fmt.Appendf(nil, "%.0f", math.Round(one*float64(time.Second)))
	}
	if json.Unmarshal(seconds, &list) == nil {
		for i := range list {
			list[i] = toNanoseconds(list[i])
		}
		seconds, _ = marshal(list) // each item is JSON
	}
	return seconds
}

type commandStream = grpc.BidiStreamingServer[pb.CommandInput, pb.CommandOutput]

func (s *server) RunCommand(stream commandStream) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	start := first.GetStart()
	t := &Terminal{JSON: start.GetJson(), stream: stream, zone: start.GetTimeZone()}
	defer t.close()
	progress := func(params []byte) {
		_ = t.send(&pb.CommandOutput{Output: &pb.CommandOutput_ProgressJson{ProgressJson: params}}) // ctx ends too
	}
	return s.serve(stream.Context(), call{caller: start.GetCaller(), progress: progress},
		func(ctx context.Context) error {
			err := s.plugin.commands[start.GetCommand()].serve(ctx, t, start)
			if err == nil {
				return nil
			}
			exit := &pb.CommandExit{Status: 1, Message: fmt.Sprintf("%.4000s", strings.ToValidUTF8(err.Error(), "?"))}
			if status, ok := errors.AsType[Exit](err); ok {
				exit = &pb.CommandExit{Status: uint32(status)}
			}
			return t.send(&pb.CommandOutput{Output: &pb.CommandOutput_Exit{Exit: exit}})
		})
}

func (c *command) serve(ctx context.Context, t *Terminal, start *pb.CommandStart) error {
	switch {
	case c == nil:
		return Errorf(NotFound, "The group %s has no commands.", start.GetCommand())
	case start.GetComplete() == "":
		return c.run(ctx, t, start.GetArgumentsJson())
	}
	words, err := c.complete[start.GetComplete()](ctx)
	t.Println(strings.Join(slices.DeleteFunc(words, func(w string) bool { return strings.Contains(w, "\n") }), "\n"))
	return err
}
