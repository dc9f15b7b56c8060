package console

import (
	"context"
	"html/template"
	"io"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxFragment = 32 << 20
	// settingsMark is where a page wants the form of its plugin's settings.
	settingsMark = "<nexus-settings></nexus-settings>"
)

// ServePluginPage shows a plugin's answer in the console's frame.
func (c *Console) ServePluginPage(w http.ResponseWriter, r *http.Request, page pluginhost.Page) {
	c.open(signedIn(func(v *request) error {
		if v.PostFormValue("do") != saveSettings {
			return c.showPluginPage(v, page, v.Method, v.PostForm)
		}
		return v.act(actions{saveSettings: func(v *request) error { return c.saveSettings(v, page.Plugin) }},
			func(v *request) error { return c.showPluginPage(v, page, http.MethodGet, nil) })
	}))(w, r)
}

func (c *Console) showPluginPage(v *request, page pluginhost.Page, method string, form url.Values) error {
	ctx := v.Context()
	// a form may be slow, and a region may long-poll
	if v.Method != http.MethodPost && !v.isFragment() && v.Query("wait") == "" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Timeout)
		defer cancel()
	}
	got, err := c.askPlugin(ctx, v, page, method, form)
	// the plugin may see the deadline first
	if deadline, limited := ctx.Deadline(); err != nil && limited && time.Until(deadline) < c.Timeout/100 {
		return v.showAs(http.StatusGatewayTimeout, "slow.html",
			map[string]any{"Plugin": page.Plugin, "Timeout": c.Timeout, "WaitURL": v.with("wait", "yes")})
	}
	if fault.Is(err, fault.PluginUnavailable) && v.Method != http.MethodPost {
		info, _ := c.Plugins.Info(page.Plugin) // one that is gone has nothing to say
		return v.showAs(http.StatusServiceUnavailable, "stopped.html", info)
	}
	if err != nil {
		return err
	}
	kind, _, _ := mime.ParseMediaType(got.header.Get("Content-Type"))
	switch {
	case got.status/100 == 3:
		notice, _ := url.QueryUnescape(got.header.Get(protocol.NoticeHeader)) // a damaged one is left out
		return v.done(nil, got.header.Get("Location"), catalog.Clip(notice, 1000))
	case kind != "text/html":
		return got.failure()
	}
	before, after, wantsSettings := strings.Cut(got.body.String(), settingsMark)
	data := map[string]any{"Before": template.HTML(before), "After": template.HTML(
		after)} //nolint:gosec // a plugin is a trusted program
	if wantsSettings {
		if data["Settings"], err = c.settingsForm(v, page.Plugin); err != nil {
			return err
		}
	}
	return v.showAs(got.status, "pluginpage.html", data)
}

func (c *Console) askPlugin(
	ctx context.Context, v *request, page pluginhost.Page, method string, form url.Values,
) (got *capture, err error) {
	form = maps.Clone(form)
	form.Del(owner.CSRFField)
	body, r := form.Encode(), v.Clone(ctx)
	r.Method, r.Body, r.ContentLength = method, io.NopCloser(strings.NewReader(body)), int64(len(body))
	r.ProtoMajor = 0 // the answer does not go to the browser's connection
	got = newCapture(maxFragment)
	defer func() {
		// This is how a relay says that the answer broke off.
		switch cause := recover(); {
		case cause == nil:
		case cause != http.ErrAbortHandler: //nolint:errorlint // it is never wrapped
			panic(cause)
		case got.cut:
			err = fault.New(fault.ResultTooLarge,
				"The page of the plugin %s is over %d MiB.", page.Plugin, maxFragment>>20)
		default:
			err = fault.New(fault.PluginUnavailable, "The plugin %s stopped in the middle of its page.", page.Plugin)
		}
	}()
	return got, c.Plugins.ServePage(got, r, page, v.SignIn.Principal)
}
