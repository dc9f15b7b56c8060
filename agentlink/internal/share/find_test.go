//go:build unix

package share

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

// find returns the matches of all pages, as PATH or PATH:LINE:TEXT. A hurried search has no time for any page.
func (s site) find(query Query, hurried bool) (matches []string, pages int) {
	s.t.Helper()
	if query.Limit == 0 {
		query.Limit = 1000
	}
	if !hurried {
		query.Deadline = time.Now().Add(time.Hour)
	}
	for found := (Found{Truncated: true}); found.Truncated; query.Cursor = found.NextCursor {
		var err error
		found, err = s.Find(s.t.Context(), query)
		check(s.t, err)
		for _, match := range found.Matches {
			text := strings.TrimPrefix(match.Path, s.base+"/")
			if match.Line > 0 {
				text += fmt.Sprintf(":%d:%s", match.Line, match.Text)
			}
			matches = append(matches, text)
		}
		if pages++; pages > 5000 || len(found.Matches) > query.Limit {
			s.t.Fatalf("page %d of %+v has %d matches", pages, query, len(found.Matches))
		}
	}
	return matches, pages
}

func (s site) wantFound(query Query, want ...string) {
	s.t.Helper()
	if got, _ := s.find(query, false); !slices.Equal(got, want) {
		s.t.Errorf("%+v: got %.300q, want %.300q", query, got, want)
	}
}

func TestFindShowsOnlyWhatCanBeRead(t *testing.T) {
	s := newSite(t)
	s.openPart(Target{Path: "new"}, "KEEP")
	readable := []string{"ro/r.txt:1:KEEP", "rw/kept/k.txt:1:KEEP", "rw/bin/agentlink:1:KEEP", "rw/hard:1:KEEP"}
	s.wantFound(Query{Contains: "KEEP"}, slices.Insert(slices.Clone(readable), 2, "rw/.ssh/keys:1:KEEP")...)
	s.wantFound(Query{Name: ".*"}, "rw/.ssh")
	s.shareHidden = false
	s.wantFound(Query{Contains: "KEEP"}, readable...)
	s.wantFound(Query{Name: "{*ssh,keys,*.json,state,o.txt}"})
	for path, want := range map[string]string{"rw/out": "outside", "rw/state": "private", "rw/ssh": "hidden"} {
		_, err := s.Find(t.Context(), Query{Path: s.at(path), Name: "*", Limit: 1})
		wantError(t, path, err, want)
	}
}

func TestFindByName(t *testing.T) {
	s := newSite(t)
	s.put(map[string]string{"ro/a/B.PDF": "", "ro/a/b/c.pdf": "", "ro/a/b/c.md": "", "ro/cafe\u0301[1]": ""})
	for glob, want := range map[string][]string{
		"*.pdf": {"ro/a/B.PDF", "ro/a/b/c.pdf"}, "*.PDF": {"ro/a/B.PDF"}, "b": {"ro/a/b"}, "a/*.pdf": {"ro/a/B.PDF"},
		"**/b/c.{md,txt}": {"ro/a/b/c.md"}, `café\[1\]`: {"ro/cafe\u0301[1]"}, "./r.???": {"ro/r.txt"}, "c": nil,
	} {
		s.wantFound(Query{Path: ".", Name: glob}, want...)
	}
	s.wantFound(Query{Path: "r.txt", Name: "*.txt"}, "ro/r.txt")
	for query, want := range map[Query]string{
		{Name: "[a"}: "not a valid glob", {Name: "{a,}{a,}{a,}"}: "braces", {Name: "/a"}: "as path",
		{Contains: "a\nb"}: "one line", {Name: "*", Cursor: "2"}: "next_cursor",
	} {
		_, err := s.Find(t.Context(), query)
		wantError(t, fmt.Sprint(query), err, want)
	}
}

func TestFindReadsTextAsPeopleSaveIt(t *testing.T) {
	s := newSite(t)
	const text = "Grüße, ÉMILE\r\n\r\nno\r\nbye émile"
	encode := func(order unicode.Endianness) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		check(t, err)
		return encoded
	}
	for name, content := range map[string]string{
		"crlf": text, "lf": strings.ReplaceAll(text, "\r", "") + "\n", "bom": "\ufeff" + text,
		"le": encode(unicode.LittleEndian), "be": encode(unicode.BigEndian),
	} {
		s.put(map[string]string{"ro/" + name: content})
		s.wantFound(Query{Path: name, Contains: "émile", Limit: 1},
			"ro/"+name+":1:Grüße, ÉMILE", "ro/"+name+":4:bye émile")
		s.wantFound(Query{Path: name, Contains: "ÉMILE"}, "ro/"+name+":1:Grüße, ÉMILE")
	}
	s.put(map[string]string{"ro/odd/latin1": "caf\xe9 word", "ro/odd/binary": "word\x00", "ro/odd/empty": ""})
	found, err := s.Find(t.Context(),
		Query{Path: "odd", Contains: "word", Limit: 9, Deadline: time.Now().Add(time.Hour)})
	if len(found.Matches) != 1 || found.Matches[0].Text != "caf\ufffd word" || found.Binary != 1 ||
		found.Unreadable > 0 {
		t.Error(found, err)
	}
}

func TestFindSkipsUTF16ThatItCouldNotResumeInTime(t *testing.T) {
	s := newSite(t)
	s.put(map[string]string{"ro/huge": "\xff\xfea\x00"})
	check(t, os.Truncate(s.at("ro/huge"), maxUTF16+2))
	found, err := s.Find(t.Context(), Query{Path: "huge", Contains: "a", Limit: 1})
	if err != nil || found.Binary != 1 {
		t.Error(found, err)
	}
}

func TestFindInHugeLines(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for shift := -8; shift <= 1; shift++ { // across the end of a piece
		long := strings.Repeat("x", 2*pieceSize+shift) + "Émile" + strings.Repeat("é", 2*pieceSize) + "émile"
		s.put(map[string]string{"ro/long": "\n" + long + "\némile"})
		for _, hurried := range []bool{false, true} {
			got, pages := s.find(Query{Path: "long", Contains: "émile", Limit: 1}, hurried)
			if len(got) != 2 || !strings.HasPrefix(got[0], "ro/long:2:…x") || !strings.Contains(got[0], "xÉmile") ||
				len(got[0]) > 300 || got[1] != "ro/long:3:émile" || hurried && pages < 3 {
				t.Fatalf("shifted by %d, in %d pages: %.400q", shift, pages, got)
			}
		}
	}
}

func TestPagesOfAnySizeHoldEachMatchOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	random := rand.New(rand.NewPCG(4, 4))
	names := []string{"a", "a.b", "a-b", "b", "ü", "Z"}
	var lines, files int
	for i := range 40 {
		path := []string{"ro", "rw", "rw/kept"}[random.IntN(3)]
		for range random.IntN(4) {
			path += "/" + names[random.IntN(len(names))]
		}
		count := random.IntN(4)
		s.put(map[string]string{fmt.Sprint(path, "/file", i): strings.Repeat("other\nneedle needle\n", count)})
		lines, files = lines+count, files+1
	}
	for query, count := range map[Query]int{{Contains: "needle"}: lines, {Name: "file*"}: files, {Name: "*"}: 0} {
		all, _ := s.find(query, false)
		if count > 0 && len(all) != count {
			t.Errorf("%+v: %d matches, want %d", query, len(all), count)
		}
		for _, query.Limit = range []int{1, 2, 7, 1000} {
			for _, hurried := range []bool{false, true} {
				if got, _ := s.find(query, hurried); !slices.Equal(got, all) {
					t.Errorf("%+v, hurried %v:\n%q\nwant\n%q", query, hurried, got, all)
				}
			}
		}
	}
}

func TestFindGoesOnPastARemovedFile(t *testing.T) {
	s := newSite(t)
	s.put(map[string]string{"ro/a": "x", "ro/b": "x", "ro/c": "x"})
	query := Query{Path: ".", Name: "?", Limit: 1, Deadline: time.Now().Add(time.Hour)}
	first, err := s.Find(t.Context(), query)
	check(t, err, os.Remove(s.at("ro/a")), os.Remove(s.at("ro/b")))
	query.Cursor = first.NextCursor
	s.wantFound(query, "ro/c")
}
