package directory

import (
	"strings"
	"testing"
)

func TestDifferentProgramsHaveDifferentLabels(t *testing.T) {
	if got := programLabel("mcp-servers/everything"); got != "mcp-servers--everything" {
		t.Errorf("got %q", got)
	}
	long := strings.Repeat("a", 50)
	programs := map[string]string{}
	names := []string{"a-b", "a/b", "a--b", "a.b", "a b", "a_b", "a-/b", "a/-b", "é", "è", long, long + "b"}
	for _, name := range names {
		label := programLabel(name)
		if other, taken := programs[label]; taken {
			t.Errorf("%q and %q are both %q", name, other, label)
		}
		programs[label] = name
		if program, original := SplitPromptName(label + separator + "x.y"); program != label || original != "x.y" {
			t.Errorf("the prompt x.y of %q turns back into %q of %q", name, original, program)
		}
	}
}

func TestNoArgumentIsListedAsNodeID(t *testing.T) {
	for _, name := range []string{"node_id", "prompt_node_id", "prompt_prompt_node_id", "prompt_x", "x"} {
		if listed := ListedArgument(name); listed == "node_id" || OriginalArgument(listed) != name {
			t.Errorf("%q is listed as %q", name, listed)
		}
	}
}
