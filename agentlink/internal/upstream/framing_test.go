package upstream

import (
	"bufio"
	"strings"
	"testing"
)

func TestTheIDOfAnOverlongResponseIsFoundInAnyOrder(t *testing.T) {
	version, id := `"jsonrpc": "2.0"`, `"id": 42`
	result := `"result": {"id": 1, "text": "` + strings.Repeat("x", 10_000) + `", "id": 2}`
	for want, orders := range map[int64][][]string{
		42: {
			{version, id, result}, {version, result, id}, {id, version, result}, {id, result, version},
			{result, version, id}, {result, id, version},
		},
		0: {{version, id, `"method": "ping"`, result}, {version, `"method": "ping"`, result, id}, {version, result}},
	} {
		for _, members := range orders {
			in := bufio.NewReaderSize(strings.NewReader("{"+strings.Join(members, ", ")+"}\r\nnext\n"), 100)
			limit := func() int { return 1000 }
			line, cut, _ := readLine(in, limit)
			if got := responseID(line); !cut || len(line) > 2*keptEndSize || got != want {
				t.Errorf("%.60q: id %d from %d bytes", members, got, len(line))
			}
			if next, cut, _ := readLine(in, limit); string(next) != "next\n" || cut {
				t.Errorf("the next line is %q", next)
			}
		}
	}
}
