package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// withCommand returns a host whose plugin has the one command "do".
func withCommand[In any](t *testing.T, handler func(context.Context, *sdk.Terminal, In) error) *sdktest.Host {
	t.Helper()
	p := sdk.New("test")
	sdk.AddCommand(p, sdk.Command{Name: "do", Summary: "Do it"}, handler)
	return sdktest.New(t, p)
}

func wantOutput(t *testing.T, got, want sdktest.Output) {
	t.Helper()
	if got != want {
		t.Errorf("got %#v\nwant %#v", got, want)
	}
}

func TestACommandsStructGivesItsArgumentsAndFlags(t *testing.T) {
	type input struct {
		Count int           `arg:"COUNT"`
		Words []string      `arg:"[WORD...]"`
		Loud  *bool         `flag:"loud,l" help:"shout"`
		Tags  []string      `flag:"tag" value:"name" help:"label it"`
		Size  uint8         `flag:"size" default:"7"`
		Ratio float64       `flag:"ratio"`
		Wait  time.Duration `flag:"wait" default:"1.5s"`
		Mood  string        `flag:"mood" choices:"fine,grim"`
	}
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in input) error {
		term.Printf("%d %q %t %#v %d %v %v %s", in.Count, in.Words, in.Loud != nil, in.Tags, in.Size, in.Ratio, in.Wait,
			in.Mood)
		return nil
	})
	for args, want := range map[string]string{
		"1":                             `1 [] false []string(nil) 7 0 1.5s `,
		"1 --tag= --loud=false":         `1 [] true []string{} 7 0 1.5s `,
		"-l --tag a,b --tag c -- -2 -x": `-2 ["-x"] true []string{"a", "b", "c"} 7 0 1.5s `,

		"9007199254740993 a,b c --size 0 --ratio .5 --wait 100h3ms --mood grim": `9007199254740993 ["a,b" "c"] false ` +
			`[]string(nil) 0 0.5 100h0m0.003s grim`,
	} {
		wantOutput(t, host.Run(strings.Fields("do "+args)...), sdktest.Output{Stdout: want})
	}
	for args, want := range map[string]string{
		"": "usage: nexusd do COUNT [WORD...]", "x": "invalid COUNT", "1 \xff": "UTF-8", "1 --size 256": "out of range",
		"1 --size -1": "--size", "1 --ratio NaN": "must be a number", "1 --wait 5": "missing unit",
		"1 --mood glad": "one of: fine, grim", "1 --nope": "see nexusd do --help",
		"1 " + strings.Repeat("x", 1<<20): "512 KiB",
	} {
		got := host.Run(strings.Fields("do " + args)...)
		sdktest.Contains(t, fmt.Sprint(got.Status, got.Stdout, got.Stderr), "1nexusd: ", want)
	}
	sdktest.Contains(t, host.Run("do", "--help").Stdout, "-l, --loud  ", "--tag name ", "--size uint", "(default 7)")
}

func TestHowACommandEnds(t *testing.T) {
	type input struct {
		How string `arg:"HOW"`
	}
	ctx, interrupt := context.WithCancel(t.Context())
	host := withCommand(t, func(ctx context.Context, term *sdk.Terminal, in input) error {
		switch in.How {
		case "panic":
			panic("boom")
		case "follow":
			term.UntilInterrupted()
			_, _ = io.ReadAll(term)
			<-ctx.Done()
		}
		fmt.Fprint(term.Stderr(), "warning\n")
		return map[string]error{
			"plain": errors.New("it \x1b[2Jbroke"), "coded": sdk.Errorf("BAD", "No."), "3": sdk.Exit(3),
			"256": sdk.Exit(256),
		}[in.How]
	})
	for how, want := range map[string]sdktest.Output{
		"well": {}, "plain": {Stderr: "nexusd: it \ufffd[2Jbroke\n", Status: 1},
		"coded": {Stderr: "nexusd: BAD: No.\n", Status: 1}, "3": {Status: 3}, "256": {Status: 125},
	} {
		want.Stderr = "warning\n" + want.Stderr
		wantOutput(t, host.Run("do", how), want)
	}
	sdktest.Contains(t, host.Run("do", "panic").Stderr, "INTERNAL")
	wantOutput(t, host.RunContext(ctx, interrupting(interrupt), "do", "follow"), sdktest.Output{})
}

// interrupting is a standard input that interrupts the command which reads it.
type interrupting func()

func (interrupt interrupting) Read([]byte) (int, error) {
	interrupt()
	return 0, io.EOF
}

func TestACommandPrintsTextOrJSON(t *testing.T) {
	host := withCommand(t, sdk.Show(func(context.Context, sdk.None) ([]string, error) {
		return []string{"<a>\nb", "\u009b\x7f"}, nil
	}, func(term *sdk.Terminal, cells []string) { term.Table([][]string{{"ONE", "TWO", ""}, cells}) }))
	wantOutput(t, host.Run("do"), sdktest.Output{Stdout: "ONE    TWO  -\n<a> b  \ufffd\ufffd\n"})
	wantOutput(t, host.Run("do", "--json"), sdktest.Output{Stdout: "[\n  \"<a>\\nb\",\n  \"\\u009b\\u007f\"\n]\n"})
}

func TestNoControlCharacterReachesTheUserHoweverOutputIsSplit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, _ sdk.None) error {
		text, err := io.ReadAll(term)
		for err == nil && len(text) > 0 {
			n := min(1+random.IntN(4), len(text))
			_, err = term.Write(text[:n])
			text = text[n:]
		}
		return err
	})
	pieces := []string{"a", "é", "文", "😀", "\n", "\x1b", "\u009b", "\xc2", "\x9b", "\xf0\x9f", "\a", "\x00"}
	for seed := range uint64(50) {
		var sent, want strings.Builder
		for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(3 * len(pieces)) {
			sent.WriteString(pieces[i%len(pieces)])
		}
		sent.WriteString(".")
		for _, r := range sent.String() {
			if unicode.IsControl(r) && r != '\n' {
				r = utf8.RuneError
			}
			want.WriteRune(r)
		}
		wantOutput(t, host.RunContext(t.Context(), strings.NewReader(sent.String()), "do"),
			sdktest.Output{Stdout: want.String()})
	}
}

func TestASecretComesOnlyFromStandardInput(t *testing.T) {
	type input struct {
		Name sdk.SecretName `arg:"NAME"`
	}
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in input) error {
		value, err := term.ReadSecret("Value")
		term.Printf("%s=%s %t", in.Name, value, errors.Is(err, sdk.ErrNoValue))
		return nil
	})
	wantOutput(t, host.RunContext(t.Context(), strings.NewReader("v\n"), "do", "K"),
		sdktest.Output{Stdout: "K=v false"})
	wantOutput(t, host.Run("do", "K"), sdktest.Output{Stdout: "K= true"})
	for _, got := range []sdktest.Output{host.Run("do", "K=hunter2"), host.Run("do", "K", "hunter2")} {
		sdktest.Contains(t, got.Stderr, "never from the command line")
		sdktest.Lacks(t, got.Stdout+got.Stderr, "hunter2")
	}
}
