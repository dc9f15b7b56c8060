package filename

import "testing"

func TestNames(t *testing.T) {
	for _, group := range []struct {
		onLinux, onWindows bool
		names              []string
	}{
		{true, true, []string{
			"a.txt", "résumé 2.pdf", "console.log", "COM10", "nullable", "a~", "notes~backup.txt", "long name~1.txt",
			"..a", " a",
		}},
		{false, false, []string{"", ".", "..", "a/b", "/", "a\x00"}},
		{true, false, []string{
			`..\a`, "C:", "a.txt:stream", "a::$DATA", "a.", "a ", ".. ", "...", "a?", "a*", "a\n", `"a"`,
			"CON", "nul", "Nul.txt", "aux.tar.gz", "PRN .txt", "com1", "LPT9.log", "COM¹", "conout$",
			"SSH~1", "MCPCON~1.JSO", "AB12C~10",
		}},
	} {
		for _, name := range group.names {
			if err := checkOn("linux", name); (err == nil) != group.onLinux {
				t.Errorf("%q on Linux: %v", name, err)
			}
			if err := checkOn("windows", name); (err == nil) != group.onWindows {
				t.Errorf("%q on Windows: %v", name, err)
			}
		}
	}
}
