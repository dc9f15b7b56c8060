//go:build linux

package main

import (
	"archive/tar"
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"time"

	"filippo.io/age"
)

const (
	// auditSpan is within the default retention.
	auditSpan = 80 * 24 * time.Hour
	// rareTool is that of the oldest record alone.
	rareTool = "rare_tool"
	noRecord = `"records":[]`
)

func auditLog(ctx context.Context, s *storedTrial, records int) error {
	path := s.broker.Env.Path
	list := func(query string) func() (string, error) { return s.route(ctx, "/v1/audit?"+query, "") }
	yesterday := time.Now().Add(-24 * time.Hour).UTC().Format(time.RFC3339)
	return s.take(
		singleStep("", func() error {
			return cmp.Or(s.broker.Backup(ctx, path("empty")), s.broker.Erase(ctx),
				addCalls(path("empty"), path("full"), path("calls.jsonl"), s.broker.APIToken, records))
		}),
		singleStep("restore", func() error { return s.broker.Restore(ctx, path("full")) }),
		s.resume(ctx, "start until ready"),
		storedStep{"the latest 100", 9, list(""), `"tool_`},
		storedStep{"the latest 100 of one credential", 9, list("who=agent-3"), `"agent-3"`},
		storedStep{"the latest 100 failures", 9, list("outcome=failed"), `"NODE_OFFLINE"`},
		storedStep{"a tool that was used once", 1, list("tool=" + rareTool), rareTool},
		storedStep{"a node that has no record", 1, list("node=absent"), noRecord},
		storedStep{"the peer: grep -i", 1, program(ctx, "grep", "-i", rareTool, path("calls.jsonl")), rareTool},
		storedStep{"the first 100 since yesterday", 1, list("after=0&since=" + yesterday), `"tool_`},
		storedStep{"nexusd audit", 9, s.command(ctx, "audit"), `"tool_`},
		singleStep("export, in pages of 10,000", func() error { return s.exportCalls(ctx, records) }),
		storedStep{"the console: activity", 9, s.page("/console/activity"), "tool_"},
		storedStep{"the console: an action that has no record", 3, s.page("/console/activity?action=absent"), "Older"},
		storedStep{"the console: the overview with its charts", 9, s.page("/console"), "Overview"},
		singleStep("backup", func() error { return s.broker.Backup(ctx, path("backup")) }),
		storedStep{"the peer: gzip -1", 1, program(ctx, "gzip", "-1", path("calls.jsonl")), ""},
		s.peak(ctx, ""),
		s.stop(ctx), s.resume(ctx, "", "--audit-max-age", "1h"),
		singleStep("pruning all", func() error {
			return s.broker.Env.Await(ctx, "the pruning", time.Minute, func() error {
				return s.take(storedStep{"", 1, list("action=call&limit=1"), noRecord})
			})
		}),
		storedStep{"the latest 100 after that", 9, list(""), "backup.create"},
	)
}

// exportCalls reads the whole log, and counts its calls.
func (s *storedTrial) exportCalls(ctx context.Context, want int) error {
	calls := 0
	for cursor := "0"; ; {
		text, err := s.route(ctx, "/v1/audit?limit=10000&after="+cursor, "")()
		if err != nil {
			return err
		}
		if strings.Contains(text, noRecord) {
			break
		}
		calls += strings.Count(text, `"action":"call"`)
		// Decoding the records would time this client.
		var page struct{ Cursor string }
		if err := json.Unmarshal([]byte("{"+text[max(strings.LastIndex(text, `"cursor"`), 0):]), &page); err != nil {
			return err
		}
		cursor = page.Cursor
	}
	if calls != want {
		return fmt.Errorf("the log has %d of %d calls", calls, want)
	}
	return nil
}

// addCalls copies a backup, and adds the audit records of months of calls, which it also writes to a plain file. Real
// calls could not be spread over months, and would fill a few large batches where a real log has many small ones.
// docs/internals/storage.md describes both formats.
func addCalls(from, to, plain, passphrase string, count int) error {
	identity, err := age.NewScryptIdentity(passphrase)
	recipient, recipientErr := age.NewScryptRecipient(passphrase)
	sealed, readErr := os.Open(from)
	copied, copyErr := os.Create(to)
	lines, linesErr := os.Create(plain)
	defer sealed.Close()
	defer copied.Close()
	defer lines.Close()
	if err := cmp.Or(err, recipientErr, readErr, copyErr, linesErr); err != nil {
		return err
	}
	recipient.SetWorkFactor(17) // as in a real backup
	opened, err := age.Decrypt(sealed, identity)
	encrypted, encryptErr := age.Encrypt(copied, recipient)
	if err := cmp.Or(err, encryptErr); err != nil {
		return err
	}
	unpacked, err := gzip.NewReader(opened)
	if err != nil {
		return err
	}
	packed, _ := gzip.NewWriterLevel(encrypted, gzip.BestSpeed) // the level is valid
	in, out, buffered := tar.NewReader(unpacked), tar.NewWriter(packed), bufio.NewWriter(lines)
	for header, err := in.Next(); !errors.Is(err, io.EOF); header, err = in.Next() {
		if err == nil {
			err = out.WriteHeader(header)
		}
		if _, copyErr := io.Copy(out, in); cmp.Or(err, copyErr) != nil {
			return cmp.Or(err, copyErr)
		}
	}
	return cmp.Or(writeCalls(out, buffered, count), buffered.Flush(), out.Close(), packed.Close(), encrypted.Close())
}

// writeCalls makes batches of one to three calls, the last of them two hours ago.
func writeCalls(archive *tar.Writer, plain io.Writer, count int) error {
	random := rand.New(rand.NewPCG(3, 3))
	at := time.Now().Add(-auditSpan - 2*time.Hour).UTC()
	var part, batch []byte
	for written := 0; written < count; batch = batch[:0] {
		who := random.IntN(8)
		for range min(1+random.IntN(3), count-written) {
			tool, outcome, node := fmt.Sprint("tool_", random.IntN(200)), "ok", random.IntN(50)
			if written == 0 {
				tool = rareTool
			} else if random.IntN(100) == 0 {
				outcome = "NODE_OFFLINE"
			}
			at = at.Add(auditSpan / time.Duration(count))
			batch = fmt.Appendf(batch, `{"time":%q,"who":"agent-%d","who_id":"token_%016[2]x","action":"call",`+
				`"tool":%q,"node":"host-%d","node_id":"node_%016[4]x","outcome":%q,"duration_ms":%de-3,`+
				`"request_bytes":%d,"result_bytes":%d}`+"\n", at.Truncate(time.Millisecond).Format(time.RFC3339Nano),
				who, tool, node, outcome, 1+random.IntN(900_000), 1+random.IntN(500), 1+random.IntN(50_000))
			written++
		}
		key := fmt.Sprintf("audit/%020d/%d/token_%016x", at.UnixNano(), len(batch), who)
		part = append(binary.AppendUvarint(part, uint64(len(key))), key...)
		part = append(binary.AppendUvarint(part, uint64(len(batch))), batch...)
		_, err := plain.Write(batch)
		if err == nil && (len(part) > 1<<20 || written == count) {
			err = archive.WriteHeader(&tar.Header{Name: fmt.Sprint("records/calls-", written), Size: int64(len(part))})
			_, writeErr := archive.Write(part)
			err, part = cmp.Or(err, writeErr), part[:0]
		}
		if err != nil {
			return err
		}
	}
	return nil
}
