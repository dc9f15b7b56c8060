package child

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// runtimeArgs splits a command line by the published rules of Microsoft's C runtime.
func runtimeArgs(line string) (args []string) {
	var word string
	var begun, quoted bool
	for line += " "; line != ""; {
		rest := strings.TrimLeft(line, `\`)
		slashes := len(line) - len(rest)
		switch {
		case rest[0] == '"':
			word, begun = word+line[:slashes/2], true
			switch {
			case slashes%2 == 1:
				word += `"`
			case quoted && rest[1] == '"':
				word, rest = word+`"`, rest[1:]
			default:
				quoted = !quoted
			}
		case (rest[0] == ' ' || rest[0] == '\t') && !quoted:
			if begun || slashes > 0 {
				args = append(args, word+line[:slashes])
			}
			word, begun = "", false
		default:
			word, begun = word+line[:slashes+1], true
		}
		line = rest[1:]
	}
	return args
}

func TestABatchFilesArgumentsStayText(t *testing.T) {
	const script = `C:\Program Files (x86)\R&D\npx.cmd`
	rapid.Check(t, func(t *rapid.T) {
		args := rapid.SliceOfN(rapid.StringOf(rapid.RuneFrom([]rune(`ab-é""\\\ &|<>^%!(),;=`+"\t"))), 0, 5).Draw(t,
			"args")
		line, err := batchLine(script, args)
		if got := runtimeArgs(line); err != nil || !slices.Equal(got, append([]string{script}, args...)) {
			t.Fatalf("%s is read as %q: %v", line, got, err)
		}
		// To cmd.exe, each quote begins or ends a stretch of text.
		for i, stretch := range strings.Split(line, `"`) {
			if i%2 == 0 && strings.ContainsAny(stretch, `&|<>^%!(),;=`) {
				t.Fatalf("cmd.exe would act on %q in %s", stretch, line)
			}
		}
	})
}

func TestWhatABatchFileCannotTakeIsRefused(t *testing.T) {
	for arg, want := range map[string]string{
		"a\nb": "line break", "a\r": "line break", strings.Repeat("a", 8192): "too long",
	} {
		if _, err := batchLine("npx.cmd", []string{"-y", arg}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: %v", arg, err)
		}
	}
	line, _ := batchLine("npx.cmd", []string{"-y", "@scope/name", `C:\dir\`})
	if line != `"npx.cmd" -y @scope/name C:\dir\` {
		t.Errorf("plain words became %s", line)
	}
}
