package section

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func randomMarkdown(random *rand.Rand) string {
	pieces := []string{
		"\n# Heading\n", "\n## 标题\r\n", "\nSetext\n===\n", "\n#\n", "\n```\n", "\n\n", "\r\n", "\t", "    ", "word ",
		"One sentence. ", "数据库备份。", strings.Repeat("汉", 500), strings.Repeat("x", 700), strings.Repeat("🙂", 90),
		strings.Repeat(" ", 1300),
	}
	var text strings.Builder
	for range random.IntN(60) {
		text.WriteString(pieces[random.IntN(len(pieces))])
	}
	return text.String()
}

func TestSectionsCoverTheTextAndOutlastAnAppend(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		text := randomMarkdown(random) + "\n\nend"
		end := 0
		sections := Split("Title", text)
		for _, s := range sections {
			if s.Offset < end || strings.TrimSpace(text[end:s.Offset]) != "" ||
				!strings.HasPrefix(text[s.Offset:], s.Body) {
				t.Fatalf("the section at %d does not follow the one that ends at %d in %q", s.Offset, end, text)
			}
			if len(s.Body) > MaxBody || strings.TrimSpace(s.Body) == "" || !utf8.ValidString(s.Input()) ||
				!strings.HasPrefix(s.Input(), "Title\n") {
				t.Fatalf("a bad section: %+v", s)
			}
			end = s.Offset + len(s.Body)
		}
		if end != len(text) {
			t.Fatalf("the sections end at %d of %q", end, text)
		}
		kept := sections[:len(sections)-1]
		if longer := Split("Title", text+"\n\n"+randomMarkdown(random)); !slices.Equal(longer[:len(kept)], kept) {
			t.Fatalf("an append changed an earlier section of %q", text)
		}
	}
}

func TestWhereSectionsBegin(t *testing.T) {
	prose := strings.Repeat("Some prose. ", 12) + "\n"
	for name, want := range map[string][]string{
		"at headings":           {prose, "# One\n" + prose + "\n", "Two\n---\n" + prose},
		"not within code":       {prose + "```sh\n# a comment\n```\n" + prose},
		"not after a bare one":  {"# One\n## Two\n" + prose},
		"after a paragraph":     {strings.Repeat(prose, 2) + "\n", strings.Repeat(prose, 2)},
		"after a Chinese stop":  {strings.Repeat("每天夜里，备份数据库。", 15), strings.Repeat("每天夜里，备份数据库。", 4)},
		"between Chinese signs": {"x" + strings.Repeat("汉", 166), "汉汉"},
	} {
		var got []string
		for _, s := range Split("", strings.Join(want, "")) {
			got = append(got, s.Body)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestContext(t *testing.T) {
	got := Split("Title", "# Backups\n"+strings.Repeat("word ", 300))
	if got[0].Context != "Title" || got[1].Context != "Title\nBackups" {
		t.Errorf("got %+v", got)
	}
	if got := Split("Title", "# Title\n"+strings.Repeat("word ", 300)); got[1].Context != "Title" {
		t.Errorf("a heading that is the title: got %+v", got)
	}
	if got := Split("Title", " \n"); len(got) != 1 || got[0].Input() != "Title" {
		t.Errorf("a title alone: got %+v", got)
	}
	if got := Split("", ""); len(got) != 0 {
		t.Errorf("nothing: got %+v", got)
	}
}
