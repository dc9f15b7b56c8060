package notify

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func verify(t *testing.T, secret string, r request) error {
	t.Helper()
	verifier, err := standardwebhooks.NewWebhook(secret)
	equal(t, "the secret", err, nil)
	return verifier.Verify([]byte(r.body), r.Header)
}

func TestAWebhookIsSignedAndGetsOnlyItsEvents(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	nodes, all := s.addWebhook("nodes", http.StatusOK, "node.*"), s.addWebhook("all", http.StatusOK)
	s.publish(sdk.DiskLow, "Low.")
	s.Publish(sdk.Event{
		ID: "evt_1", Type: sdk.NodeOffline, Time: time.Now().Truncate(time.Hour),
		EventContent: sdk.EventContent{
			Text: `"%s" is off.`, Path: "/console/n", Details: map[string]string{"node": "é"},
		},
	})
	got := nodes.await(1)[0]
	equal(t, "the signature", verify(t, nodes.secret, got), nil)
	equal(t, "another's secret fails", verify(t, all.secret, got) != nil, true)
	equal(t, "the path", got.URL.Path, secretPath)
	at := decode[struct{ Timestamp string }](t, got.body).Timestamp
	fill := strings.NewReplacer("URL", s.URL+"/console/n", "AT", at, "TEXT", `\"%s\" is off.`)
	equal(t, "the body", got.body, fill.Replace(
		`{"data":{"count":1,"events":[{"id":"evt_1","timestamp":"AT","text":"TEXT","url":"URL",`+
			`"details":{"node":"é"}}],"text":"TEXT","url":"URL"},"timestamp":"AT","type":"node.offline"}`))
	equal(t, "ids differ by receiver", all.await(2)[1].id() != got.id(), true)
}

func TestNtfyGetsJSONAtItsRoot(t *testing.T) {
	t.Parallel()
	s, ntfy := newSetup(t, quickTiming()), newServer(t, http.StatusOK)
	address := strings.Replace(ntfy.URL, "//", "//:tk_1@", 1) + "/proxy" + secretPath + "/?auth=x"
	equal(t, "its secret", s.add(NewReceiver{Name: "phone", Ntfy: address}).Secret, "")
	s.publish(sdk.ApprovalWaiting, "<Text>\nTitle: forged")
	got := ntfy.await(1)[0]
	_, token, _ := got.BasicAuth()
	equal(t, "the request", got.RequestURI+" "+token, "/proxy/?auth=x tk_1")
	equal(t, "the body", got.body, `{"click":"`+s.URL+`/console/nodes","message":"<Text> Title: forged","priority":4,`+
		`"title":"Nexusd: approval.waiting","topic":"hunter2"}`)
}

func TestARetryKeepsItsIDAndBodyAcrossProcesses(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	hook := s.addWebhook("hook", http.StatusServiceUnavailable)
	repeated := sdk.Event{ID: "evt_1", Type: sdk.DiskLow, EventContent: sdk.EventContent{Text: "Low."}}
	s.Publish(repeated)
	hook.await(2)
	equal(t, "the error", s.receiver("hook").Error, "It answered 503 Service Unavailable.")
	equal(t, "a restart", s.Install(newPlugin(quickTiming())), nil)
	s.Publish(repeated) // as if the first process had ended before it could answer
	hook.status.Store(http.StatusOK)
	s.awaitIdle()
	for _, r := range hook.all() {
		equal(t, "an attempt", r.id()+r.body, hook.all()[0].id()+hook.all()[0].body)
		equal(t, "its signature", verify(t, hook.secret, r), nil)
	}
	equal(t, "another restart", s.Install(newPlugin(quickTiming())), nil)
	after := s.receiver("hook")
	equal(t, "the state", fmt.Sprint(after.Waiting, after.Error, after.DeliveredAt.IsZero()), "0false")
	equal(t, "delivered", len(hook.taken()) > 0, true)
}

func TestAReceiverThatHangsDelaysNothing(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	dead, alive := s.addWebhook("a-dead", hangs), s.addWebhook("alive", http.StatusOK)
	s.publish(sdk.DiskLow, "One.")
	dead.await(1)
	s.publish(sdk.DiskLow, "Two.")
	alive.await(2)
	sdktest.Contains(t, s.do(http.MethodDelete, "/A-DEAD", nil), `"waiting":2`)
	sdktest.Contains(t, s.do(http.MethodDelete, "/a-dead", nil), sdk.NotFound)
	equal(t, "the audit", fmt.Sprint(s.Audited()[2:]), "[notify.receiver.remove a-dead webhook]")
}

func TestAFloodBecomesASummaryThatHoldsUpNoOtherType(t *testing.T) {
	t.Parallel()
	slow := quickTiming()
	slow.paces = map[string]pace{Webhook: {3, time.Hour}, Ntfy: {2, time.Hour}}
	s, ntfy := newSetup(t, slow), newServer(t, http.StatusOK)
	s.add(NewReceiver{Name: "phone", Ntfy: ntfy.URL + secretPath})
	hook := s.addWebhook("hook", http.StatusOK)
	for i := range 200 {
		s.publish(sdk.NodeOffline, fmt.Sprint("Node ", i))
	}
	s.publish(sdk.ApprovalWaiting, "Waits.")
	sdktest.Contains(t, hook.await(4)[3].body, "Waits.")
	sdktest.Contains(t, ntfy.await(3)[2].body, "Waits.")
	eventually(t, "only the summaries", func() bool {
		return s.receiver("hook").Waiting+s.receiver("phone").Waiting == 2
	})

	equal(t, "a restart, which ends the gathering", s.Install(newPlugin(slow)), nil)
	summary := decode[payload](t, hook.await(5)[4].body).Data
	equal(t, "the summary", fmt.Sprint(summary.Count, len(summary.Events), summary.Events[0]), "197 50 {Node 3}")
	sdktest.Contains(t, ntfy.await(4)[3].body, `198 more events of the type node.offline.\nNode 2\n`, `Node 6\n…"`)
}

func TestEachEventArrivesUnderOneIDThroughFailuresAndRestarts(t *testing.T) {
	t.Parallel()
	const events = 150
	random := rand.New(rand.NewPCG(18, 1))
	s := newSetup(t, quickTiming())
	hook := s.addWebhook("hook", http.StatusOK)
	for i := range events {
		switch random.IntN(15) {
		case 0:
			equal(t, "a restart", s.Install(newPlugin(quickTiming())), nil)
		case 1, 2:
			hook.status.Store([]int32{http.StatusOK, http.StatusBadGateway}[random.IntN(2)])
		}
		s.publish([]string{sdk.NodeOffline, sdk.JobFinished}[random.IntN(2)], fmt.Sprint(i))
	}
	hook.status.Store(http.StatusOK)
	s.awaitIdle()
	bodies, counts := map[string]string{}, map[string]int{}
	for _, r := range hook.all() {
		if earlier, repeated := bodies[r.id()]; repeated {
			equal(t, "the body of a repeated id", r.body, earlier)
		}
		bodies[r.id()] = r.body
	}
	total := 0
	for _, r := range hook.taken() {
		count := decode[payload](t, r.body).Data.Count
		total += count - counts[r.id()]
		counts[r.id()] = count
	}
	equal(t, "events", total, events)
}

func TestARefusedOrOldNoticeIsGivenUp(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	hook := s.addWebhook("hook", http.StatusOK)
	s.publish(sdk.DiskLow, "poison")
	s.publish(sdk.DiskLow, "Next.")
	s.awaitIdle()
	equal(t, "attempts, and drops", fmt.Sprint(len(hook.all()), s.receiver("hook").Dropped), "6 1")

	brief := quickTiming()
	brief.lifetime = time.Millisecond
	equal(t, "a restart", s.Install(newPlugin(brief)), nil)
	hook.status.Store(http.StatusNotFound)
	s.publish(sdk.DiskLow, "Old.")
	s.awaitIdle()
	equal(t, "drops", s.receiver("hook").Dropped, 2)
}

func TestWithoutAReceiverAnEventTouchesNoStorage(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	s.addWebhook("hook", http.StatusOK)
	s.do(http.MethodDelete, "/hook", nil)
	before := s.StorageUses("notify")
	for range 100 {
		s.publish(sdk.JobFinished, "Done.")
	}
	const lateReads = 2 // of the background work, which the two changes have woken
	equal(t, "no use of storage", s.StorageUses("notify") <= before+lateReads, true)
}

func TestATestSaysWhatFailedWithoutTheURL(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	untrusted := httptest.NewTLSServer(http.NotFoundHandler())
	defer untrusted.Close()
	redirects := newServer(t, http.StatusTemporaryRedirect)
	for i, c := range [][2]string{
		{newServer(t, http.StatusOK).URL, `"ok":true`}, {newServer(t, http.StatusNotFound).URL, "404 Not Found"},
		{redirects.URL, "Redirects are not followed"}, {untrusted.URL, "certificate is not trusted"},
		{strings.Replace(redirects.URL, "http", "https", 1), "plain HTTP"},
	} {
		name := s.add(NewReceiver{Name: fmt.Sprint(i), Webhook: c[0] + secretPath}).Name
		sdktest.Contains(t, s.do(http.MethodPost, "/"+name+"/test", nil), c[1])
	}
	equal(t, "requests to the one that redirects", len(redirects.all()), 1)

	impatient := quickTiming()
	impatient.timeout = time.Millisecond
	equal(t, "a restart", s.Install(newPlugin(impatient)), nil)
	s.addWebhook("slow", hangs)
	sdktest.Contains(t, s.do(http.MethodPost, "/slow/test", nil), "did not answer within 1ms")
}

func TestBadReceiversAreRefused(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	good := newServer(t, http.StatusOK).URL + secretPath
	s.add(NewReceiver{Name: "taken", Webhook: good})
	for _, c := range []struct {
		NewReceiver
		cause string
	}{
		{NewReceiver{Name: "TAKEN", Ntfy: good}, sdk.Conflict},
		{NewReceiver{Name: good, Ntfy: good}, "name has up to"},
		{NewReceiver{Name: "rcv_1", Ntfy: good}, "name has up to"},
		{NewReceiver{Name: "n"}, "exactly one"},
		{NewReceiver{Name: "n", Webhook: good, Ntfy: good}, "exactly one"},
		{NewReceiver{Name: "n", Webhook: "file://" + secretPath}, "must start with"},
		{NewReceiver{Name: "n", Webhook: good + "%zz"}, "must start with"},
		{NewReceiver{Name: "n", Webhook: good + strings.Repeat("x", maxURL)}, "2048 bytes"},
		{NewReceiver{Name: "n", Webhook: "http://127.0.0.1:99999" + secretPath}, "port"},
		{NewReceiver{Name: "n", Ntfy: strings.TrimSuffix(good, secretPath)}, "ends with its topic"},
		{NewReceiver{Name: "n", Ntfy: good, Events: []string{"node.ofline"}}, "approval.waiting, job.finished"},
		{NewReceiver{Name: "n", Ntfy: good, Events: []string{""}}, "No event matches"},
	} {
		sdktest.Contains(t, s.do(http.MethodPost, "", c.NewReceiver), c.cause)
	}
	for i := range maxReceivers - 1 {
		s.add(NewReceiver{Name: fmt.Sprint(i), Ntfy: good})
	}
	sdktest.Contains(t, s.do(http.MethodPost, "", NewReceiver{Name: "n", Ntfy: good}), "which is the limit")
}

func TestAListedHostHasNoSubdomains(t *testing.T) {
	for address, want := range map[string]string{
		"https://user:secret@example.test/topic": "example.test",
		"https://secret.hooks.example.test./":    "*.example.test", "http://127.0.0.1:8080/x": "127.0.0.1:8080",
		"http://[::1]/x": "[::1]",
	} {
		equal(t, address, receiver{URL: address}.publicHost(), want)
	}
}

func TestThePage(t *testing.T) {
	t.Parallel()
	s, hook := newSetup(t, quickTiming()), newServer(t, http.StatusOK)
	sdktest.Contains(t, s.Visit(pagePath).Body, "no receiver yet", `value="tool.changed"`)
	add := func(name string) string {
		body := s.Visit(pagePath, "do", "add", "name", name, "kind", Webhook, "url", hook.URL+secretPath,
			"event", sdk.DiskLow).Body
		sdktest.Lacks(t, body, secretPath)
		return body
	}
	sdktest.Contains(t, add("<b>"), `class="problem"`, `value="&lt;b&gt;"`, `value="disk.low" checked`)
	sdktest.Contains(t, add("ops"), "whsec_")

	id := s.receiver("ops").ID
	tested := s.Visit(pagePath, "do", "test", "receiver", id)
	sdktest.Contains(t, tested.Notice+tested.Body, "has taken the test", "Working", "for disk.low")
	sdktest.Lacks(t, tested.Body, "whsec_", secretPath)
	hook.status.Store(http.StatusGone)
	sdktest.Contains(t, s.Visit(pagePath, "do", "test", "receiver", id).Body, "did not reach ops", "Failing")
	sdktest.Contains(t, s.Visit(pagePath, "do", "remove", "receiver", id).Body, "no receiver yet")
}

func TestAReceiverGetsWhatItsAdminMaySee(t *testing.T) {
	t.Parallel()
	s := newSetup(t, quickTiming())
	ed := s.AddUser("ed", sdk.Admin)
	forEd := sdktest.Caller{UserID: ed.UserID, Delegated: true}
	hooks := map[string]*server{
		"first": s.addWebhook("first", http.StatusOK), "ed": setup{s.As(ed), t}.addWebhook("ed", http.StatusOK),
		"delegated": setup{s.As(forEd), t}.addWebhook("delegated", http.StatusOK),
	}
	publish := func(text, privateTo string) {
		s.Publish(sdk.Event{Type: sdk.JobFinished, PrivateTo: privateTo, EventContent: sdk.EventContent{Text: text}})
		eventually(t, "the deliveries", func() bool {
			return s.receiver("first").Waiting+s.receiver("ed").Waiting+s.receiver("delegated").Waiting == 0
		})
	}
	publish("<all>", "")
	publish("<first>", sdk.FirstUser)
	publish("<ed>", ed.UserID)
	s.SetUser(sdk.User{ID: ed.UserID, Name: "ed", Role: sdk.Member})
	publish("<later>", "")
	for name, want := range map[string]int{"first": 3, "ed": 2, "delegated": 1} {
		equal(t, "the notices of "+name, len(hooks[name].all()), want)
		equal(t, name+" is paused", s.receiver(name).Paused, name != "first")
	}
}
