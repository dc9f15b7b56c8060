package console

import (
	"bytes"
	"encoding/base64"
	"html/template"
	"image/png"

	"github.com/pquerna/otp"

	"github.com/nexusd/nexusd/agentlink/fault"
)

// notices are fixed, so that no link can put words on the page.
var notices = map[string]string{
	"password": "Your password is changed, and every other browser is signed out.",
	"ended":    "That browser is signed out.",
	"code-on":  "The second factor is on.",
	"code-off": "The second factor is off.",
}

func (c *Console) showAccount(v *visit, problem error) error {
	return v.show("account.html", map[string]any{"Account": c.Owner.Summary(), "Notice": notices[v.URL.Query().Get("done")]}, problem)
}

func (c *Console) changed(v *visit, notice string, err error) error {
	if err != nil {
		return c.showAccount(v, err)
	}
	return v.redirect(accountPath + "?done=" + notice)
}

func (c *Console) changePassword(v *visit) error {
	password, err := v.newPassword()
	if err == nil {
		err = c.Owner.ChangePassword(v.w, v.Request, v.SignIn, v.PostFormValue("password"), password)
	}
	return c.changed(v, "password", err)
}

func (c *Console) endSignIn(v *visit) error {
	return c.changed(v, "ended", c.Owner.End(v.SignIn.Principal, v.PathValue("id")))
}

func (c *Console) showSecondFactor(v *visit) error {
	key, err := c.Owner.NewSecondFactor()
	if err != nil {
		return err
	}
	return showKey(v, key, nil)
}

func showKey(v *visit, key *otp.Key, problem error) error {
	const pixels = 400
	var picture bytes.Buffer
	code, err := key.Image(pixels, pixels)
	if err == nil {
		err = png.Encode(&picture, code)
	}
	if err != nil {
		return err
	}
	source := template.URL("data:image/png;base64," + base64.StdEncoding.EncodeToString(picture.Bytes())) //nolint:gosec // it is base64
	return v.show("secondfactor.html", map[string]any{"Key": key, "Picture": source}, problem)
}

func (c *Console) enableSecondFactor(v *visit) error {
	key, err := otp.NewKeyFromURL(v.PostFormValue("key"))
	if err != nil {
		return fault.New(fault.InvalidArgument, "The form is damaged. Load the page again.")
	}
	if err := c.Owner.EnableSecondFactor(v.Context(), v.SignIn, v.PostFormValue("password"), key.Secret(), v.PostFormValue("code")); err != nil {
		return showKey(v, key, err) // the same key, which the app already has
	}
	return c.changed(v, "code-on", nil)
}

func (c *Console) disableSecondFactor(v *visit) error {
	return c.changed(v, "code-off", c.Owner.DisableSecondFactor(v.Context(), v.SignIn, v.PostFormValue("password")))
}
