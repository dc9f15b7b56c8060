package plugincmd

import (
	"cmp"
	"encoding/csv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// value is what the user gave for a parameter. It is a pflag.Value.
type value struct {
	*pb.Parameter
	// items is nil if the parameter was not given and has no default.
	items []any
}

func newValue(p *pb.Parameter) *value {
	v := &value{Parameter: p}
	if p.GetDefaultValue() != "" {
		_ = v.add(p.GetDefaultValue()) // CheckCommands has parsed it
	}
	return v
}

func (v *value) add(text string) error {
	item, err := hostcore.ParseValue(v.Parameter, text)
	if !v.GetRepeated() {
		v.items = nil
	}
	v.items = append(v.items, item)
	return err
}

// Set splits a repeated flag's text at commas, unless it is a path.
func (v *value) Set(text string) error {
	if !v.GetRepeated() || hostcore.PathKind(v.Parameter) != "" {
		return v.add(text)
	}
	if v.items == nil {
		v.items = []any{}
	}
	if text == "" {
		return nil
	}
	texts, err := csv.NewReader(strings.NewReader(text)).Read()
	for _, text := range texts {
		err = cmp.Or(err, v.add(text))
	}
	return err
}

func (v *value) String() string { return v.GetDefaultValue() }

// Type is the word that help shows for the value. A path's is fixed, so that users know what they hand over.
func (v *value) Type() string {
	switch kind := hostcore.PathKind(v.Parameter); {
	case kind == "FILE":
		return "file"
	case kind == "DIR":
		return "folder"
	case v.GetType() == protocol.Boolean:
		return "bool"
	}
	short := map[string]string{protocol.Integer: "int", protocol.Unsigned: "uint"}
	return cmp.Or(v.GetPlaceholder(), short[v.GetType()], v.GetType())
}

// repeatedValue has the shell offer its flag again.
type repeatedValue struct{ *value }

// GetSlice implements cobra.SliceValue.
func (repeatedValue) GetSlice() []string { return nil }

func addFlag(flags *pflag.FlagSet, p *pb.Parameter) *value {
	v := newValue(p)
	// pflag would show a word in backquotes in place of the type.
	flag := flags.VarPF(v, p.GetName(), p.GetShorthand(), strings.ReplaceAll(p.GetHelp(), "`", "'"))
	if p.GetRepeated() {
		flag.Value = repeatedValue{v}
	}
	if p.GetType() == protocol.Boolean {
		flag.NoOptDefVal = "true"
	}
	if hostcore.PathKind(p) != "" { // a variable such as NEXUS_TLS_KEY names a file that is meant for another command
		flag.Annotations = map[string][]string{cliutil.NoVariable: {"true"}}
	}
	return v
}
