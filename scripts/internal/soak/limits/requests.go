//go:build linux

package limits

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// on returns arguments for one of the plain nodes, for any number. members end with a comma.
func (t *trial) on(i int, members string) string {
	return fmt.Sprintf(`{%s"node_id":%q}`, members, t.crowd.Node(i%t.nodes))
}

// onSpare is for the one node more, which has free places when the others have none.
func (t *trial) onSpare() string { return fmt.Sprintf(`{"node_id":%q}`, t.crowd.Node(t.nodes)) }

func (t *trial) post(i int, body string) client.Answer {
	return t.Client(i).Do(t.ctx, http.MethodPost, "/mcp", body)
}

// request makes a call of exactly size bytes.
func (t *trial) request(i, size int) client.Answer {
	return client.ToolAnswer(t.post(i, padded(client.CallMessage("make", t.on(i, `"pad":"%s",`)), size)))
}

// result asks for a result of exactly size bytes.
func (t *trial) result(i, size int, dawdle time.Duration) client.Answer {
	return t.fetch(i, client.CallMessage("make", t.on(i, fmt.Sprintf(`"size":%d,`, size))), size, dawdle)
}

// fetch dawdles before it reads an answer. One that has at least size bytes is OK, and is not kept.
func (t *trial) fetch(i int, message string, size int, dawdle time.Duration) client.Answer {
	response, answer := t.Client(i).Open(t.ctx, http.MethodPost, "/mcp", message)
	if response == nil {
		return answer
	}
	defer response.Body.Close()
	head, err := io.ReadAll(io.LimitReader(response.Body, 4*kib))
	t.pause(dawdle)
	rest, restErr := io.Copy(io.Discard, response.Body)
	if err := cmp.Or(err, restErr); err != nil {
		return client.Broken(err)
	}
	if len(head)+int(rest) >= size {
		return answer
	}
	answer = client.ToolAnswer(client.Answer{Code: client.OK, Text: string(head)})
	if answer.Code == client.OK {
		answer.Code = "too short"
	}
	return answer
}

func batch(count int, message string) string {
	return "[" + strings.Repeat(message+",", count-1) + message + "]"
}

// whileHeld keeps count calls running, in turn on each plain node, while meanwhile runs.
func (t *trial) whileHeld(count int, meanwhile func()) {
	var calls sync.WaitGroup
	defer calls.Wait()
	calls.Go(func() {
		t.expectAll(fmt.Sprint(count, " held calls"), atOnce(count, func(i int) client.Answer {
			return t.Client(i).Call(t.ctx, "hold", t.on(i, ""))
		}), client.OK)
	})
	t.fail(t.Site.Await(t.ctx, "the calls to start", time.Minute, func() error {
		if held := t.Client(0).Call(t.ctx, "held", t.onSpare()); held.Text != fmt.Sprint(count) {
			return fmt.Errorf("so many have: %v", held)
		}
		return nil
	}))
	meanwhile()
	t.fail(t.Client(0).Call(t.ctx, "release", t.onSpare()).Err())
}

// stallDownloads begins count downloads in turn on each plain node, and reads none until meanwhile has run.
func (t *trial) stallDownloads(count int, meanwhile func()) []client.Answer {
	files := inTurn(t.nodes, func(i int) client.Answer { return t.Client(0).Publish(t.ctx, "publish", t.on(i, "")) })
	var begun, ended sync.WaitGroup
	answers, resume := make([]client.Answer, count), make(chan struct{})
	for i := range count {
		begun.Add(1)
		ended.Go(func() {
			var response *http.Response
			answers[i] = files[i%len(files)]
			if answers[i].Code == client.OK {
				// Over HTTP/1.1 the kernel's buffers would take the whole file.
				response, answers[i] = t.Client(1).Open(t.ctx, http.MethodGet, answers[i].Text, "")
			}
			begun.Done()
			if response == nil {
				return
			}
			defer response.Body.Close()
			<-resume
			if size, err := io.Copy(io.Discard, response.Body); err != nil || size != fileSize {
				answers[i] = client.Answer{Code: "cut off", Text: fmt.Sprint(size, " bytes: ", err)}
			}
		})
	}
	begun.Wait()
	meanwhile()
	close(resume)
	ended.Wait()
	return answers
}

// prose is size bytes of words.
func prose(size int) string {
	var text strings.Builder
	for i := 0; text.Len() < size; i++ {
		fmt.Fprint(&text, "word", i%5000, " ")
	}
	return text.String()[:size-1] + "."
}

func documentPath(i int) string { return fmt.Sprintf("recall/docs/limit-%d.md", i) }

// writeDocument brings front matter, so that none is added and the document has exactly size bytes.
func (t *trial) writeDocument(i, size int) client.Answer {
	const head = "---\ntitle: A limit\n---\n"
	content := head + prose(size-len(head)-1) + "\n"
	return t.Client(i).Call(t.ctx, "recall_write",
		fmt.Sprintf(`{"target":"markdown","action":"create","confirmed":true,"path":%q,"content":%q}`, documentPath(i),
			content))
}

func (t *trial) writeNote(i, size int) client.Answer {
	return t.Client(i).Call(t.ctx, "private_note_manage",
		fmt.Sprintf(`{"action":"write","confirmed":true,"path":"limit-%d.md","content":%q}`, i, prose(size)))
}

func (t *trial) makeOwner() {
	setUp := t.Broker.Command(t.ctx, "admin", "init", "admin", "--password-stdin")
	setUp.Stdin = strings.NewReader(t.Broker.APIToken)
	_, err := proc.Output(setUp)
	t.fail(err)
}

func (t *trial) mistypePassword(i int) client.Answer {
	form := url.Values{"user": {"admin"}, "password": {"not the password"}}
	return t.Client(i).Do(t.ctx, http.MethodPost, "/console/sign-in", form.Encode(), "Content-Type",
		"application/x-www-form-urlencoded")
}
