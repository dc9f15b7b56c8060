package nexusdock

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"golang.org/x/text/encoding/unicode"

	"github.com/nexusd/nexusd/internal/fault"
)

func TestRecordsGoVerbatimUntilTheBrokerIsLost(t *testing.T) {
	const record = `{"revision":9007199254740993,"statement":"é"}`
	wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(record)
	files := fstest.MapFS{}
	for name, content := range map[string]string{
		"a.json": record, "b.JSON": "\ufeff" + record, "c.json": "[]", "d.json": wide, "e.json": record,
		"f.json": record,
	} {
		files[recordsDir+"/"+name] = &fstest.MapFile{Data: []byte(content)}
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, files); err != nil {
		t.Fatal(err)
	}
	lost := errors.New("lost")
	replies := []any{
		`{"outcome":"imported"}`, fault.New(fault.InvalidArgument, "Refused."),
		`{"outcome":"kept","cause":"A different one."}`, lost,
	}
	var progress string
	report, err := Import{
		RecallDir: dir, DryRun: true,
		Progress: func(done, total int) { progress += fmt.Sprintf("%d/%d ", done, total) },
		Do: func(_ context.Context, _, route string, body, answer any) error {
			sent, _ := json.Marshal(body)
			if route+string(sent) != `/v1/evolution/import{"dry_run":true,"overwrite":false,"record":`+record+"}" {
				t.Errorf("%s got %s", route, sent)
			}
			reply := replies[0]
			replies = replies[1:]
			if err, failed := reply.(error); failed {
				return err
			}
			return json.Unmarshal([]byte(reply.(string)), answer)
		},
	}.Run(t.Context())
	if !errors.Is(err, lost) || report.Evolution != (Tally{Imported: 1, Kept: 1}) || report.Incomplete ||
		progress != "1/6 2/6 3/6 4/6 " {
		t.Fatalf("got %v, %+v and %s", err, report, progress)
	}
	for _, want := range []string{"b.JSON Refused.", "c.json It is not a JSON object.", "d.json A different one"} {
		if named := fmt.Sprint(report.LeftOut, report.Kept); !strings.Contains(named, want) {
			t.Errorf("missing %q in %s", want, named)
		}
	}
}
