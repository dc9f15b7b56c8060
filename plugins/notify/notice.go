package notify

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// maxListed bounds the events that a summary lists, and maxLines those that a phone shows.
	maxListed = 50
	maxLines  = 5
	maxAnswer = 64 << 10
)

// notice is one message for one receiver: an event, or a summary of several of one type.
type notice struct {
	// ID is the webhook-id.
	ID     string      `json:"id"`
	Events []sdk.Event `json:"events"`
	// Count includes the events that are not listed.
	Count int `json:"count"`
	// Due is set for a summary, which gathers events until then.
	Due time.Time `json:"due,omitzero"`

	key string
	// gathering ends with the first attempt, or with the process: an id must always stand for the same content.
	gathering bool
	refusals  int
}

func newNotice(e sdk.Event) notice {
	return notice{ID: newID("msg_"), Events: []sdk.Event{e}, Count: 1}
}

func (n notice) eventType() string { return n.Events[0].Type }

func (n notice) text() string {
	if n.Count == 1 {
		return n.Events[0].Text
	}
	return fmt.Sprintf("%d more events of the type %s.", n.Count, n.eventType())
}

func link(publicURL string, events ...sdk.Event) string {
	for _, e := range events {
		if e.Path == "" || e.Path != events[0].Path {
			return publicURL + "/console"
		}
	}
	return publicURL + events[0].Path
}

// webhookBody has the form that Standard Webhooks recommends.
func (n notice) webhookBody(publicURL string) any {
	type listed struct {
		ID        string            `json:"id"`
		Timestamp time.Time         `json:"timestamp"`
		Text      string            `json:"text"`
		URL       string            `json:"url"`
		Details   map[string]string `json:"details,omitempty"`
	}
	var events []listed
	for _, e := range n.Events {
		events = append(events, listed{e.ID, e.Time, e.Text, link(publicURL, e), e.Details})
	}
	return map[string]any{"type": n.eventType(), "timestamp": n.Events[0].Time, "data": map[string]any{
		"text": n.text(), "url": link(publicURL, n.Events...), "count": n.Count, "events": events,
	}}
}

func (n notice) ntfyBody(publicURL, topic string) any {
	const usual, high = 3, 4
	lines := []string{n.text()}
	if n.Count > 1 {
		for _, e := range n.Events[:min(len(n.Events), maxLines)] {
			lines = append(lines, e.Text)
		}
	}
	if n.Count > maxLines {
		lines = append(lines, "…")
	}
	priority := usual
	if n.eventType() == sdk.ApprovalWaiting {
		priority = high
	}
	// ntfy refuses a message over 4,096 bytes.
	return map[string]any{
		"topic": topic, "title": "Nexusd: " + n.eventType(),
		"message": textutil.Truncate(strings.Join(lines, "\n"), 3000), "priority": priority,
		"click": link(publicURL, n.Events...),
	}
}

func (r receiver) request(ctx context.Context, n notice) (*http.Request, error) {
	target, err := url.Parse(r.URL)
	if err != nil {
		return nil, err
	}
	content := n.webhookBody(sdk.PublicURL(ctx))
	if r.Kind == Ntfy {
		var topic string
		target, topic = splitTopic(*target)
		content = n.ntfyBody(sdk.PublicURL(ctx), topic)
	}
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(r.Kind != Ntfy) // escapes could take a message past ntfy's limit for the whole body
	if err := encoder.Encode(content); err != nil {
		return nil, err
	}
	body := bytes.TrimSpace(encoded.Bytes())
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "nexusd-notify")
	if r.Kind == Webhook {
		now := strconv.FormatInt(time.Now().Unix(), 10)
		mac := hmac.New(sha256.New, r.Key)
		fmt.Fprintf(mac, "%s.%s.%s", n.ID, now, body)
		request.Header.Set("Webhook-Id", n.ID)
		request.Header.Set("Webhook-Timestamp", now)
		request.Header.Set("Webhook-Signature", "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	}
	return request, nil
}

// failure is why an attempt failed. Its reason is in our own words: Go's errors hold the URL, and an answer may too.
type failure struct {
	reason string
	// ofNotice means that the receiver objects to this notice, and may take others.
	ofNotice   bool
	retryAfter time.Duration
}

func newClient() *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxResponseHeaderBytes = maxAnswer
	// Notices are rare. On a connection that is reused, Go would also log whatever a server sends unasked.
	transport.DisableKeepAlives = true
	return &http.Client{
		Transport: transport,
		// A redirect would take the notice to a server that the owner did not choose.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// send makes one attempt, and returns nil if the receiver has taken the notice.
func (s *service) send(ctx context.Context, r receiver, n notice) *failure {
	ctx, cancel := context.WithTimeout(ctx, s.timing.timeout)
	defer cancel()
	request, err := r.request(ctx, n)
	if err != nil {
		return &failure{reason: "The request cannot be made."}
	}
	answer, err := s.client.Do(request)
	if err != nil {
		return &failure{reason: s.describe(cmp.Or(ctx.Err(), err))}
	}
	_ = answer.Body.Close() // the status says all
	code := answer.StatusCode
	if code/100 == 2 {
		return nil
	}
	seconds, _ := strconv.ParseUint(answer.Header.Get("Retry-After"), 10, 16) // zero if absent or a date
	f := &failure{
		reason:     strings.TrimSpace(fmt.Sprintf("It answered %d %s", code, http.StatusText(code))) + ".",
		retryAfter: time.Duration(seconds) * time.Second,
		ofNotice: code == http.StatusBadRequest || code == http.StatusRequestEntityTooLarge ||
			code == http.StatusUnprocessableEntity,
	}
	if code/100 == 3 {
		f.reason += " Redirects are not followed: add the receiver with its final URL."
	}
	return f
}

func (s *service) describe(err error) string {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Sprintf("It did not answer within %v.", s.timing.timeout)
	case errors.As(err, new(*net.DNSError)):
		return "Its host name cannot be resolved."
	case errors.Is(err, syscall.ECONNREFUSED):
		return "It refused the connection."
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return "Its certificate is not trusted, has expired, or is for another name."
	case errors.Is(err, http.ErrSchemeMismatch):
		return "It speaks plain HTTP, but its URL starts with https."
	}
	return "The connection failed, or gave no HTTP answer."
}
