package console

import (
	"bytes"
	"encoding/base64"
	"html/template"
	"image/png"

	"github.com/pquerna/otp"
)

func (c *Console) showAccount(v *request) error { return v.show("account.html", c.Owner.Summary()) }

func (c *Console) changePassword(v *request) error {
	password, err := v.newPassword()
	if err == nil {
		err = c.Owner.ChangePassword(v.w, v.Request, v.SignIn, v.PostFormValue("password"), password)
	}
	return v.again(err, "Your password is changed, and every other browser is signed out.")
}

func (c *Console) endSignIn(v *request) error {
	return v.again(c.Owner.End(v.SignIn.Principal, v.PostFormValue("id")), "That browser is signed out.")
}

func (c *Console) showSecondFactor(v *request) error {
	key, err := c.Owner.NewSecondFactor()
	if v.PostForm.Has("key") { // the app already has that one
		key, err = otp.NewKeyFromURL(v.PostFormValue("key"))
	}
	if err != nil {
		return errBadForm
	}
	const pixels = 400
	var picture bytes.Buffer
	code, err := key.Image(pixels, pixels)
	if err == nil {
		err = png.Encode(&picture, code)
	}
	if err != nil {
		return err
	}
	source := template.URL("data:image/png;base64," +
		base64.StdEncoding.EncodeToString(picture.Bytes())) //nolint:gosec // it is base64
	return v.show("secondfactor.html", map[string]any{"Key": key, "Picture": source})
}

func (c *Console) enableSecondFactor(v *request) error {
	key, err := otp.NewKeyFromURL(v.PostFormValue("key"))
	if err != nil {
		return errBadForm
	}
	err = c.Owner.EnableSecondFactor(v.Context(), v.SignIn, v.PostFormValue("password"), key.Secret(),
		v.PostFormValue("code"))
	return v.done(err, accountPath, "The second factor is on.")
}

func (c *Console) disableSecondFactor(v *request) error {
	return v.again(c.Owner.DisableSecondFactor(v.Context(), v.SignIn, v.PostFormValue("password")),
		"The second factor is off.")
}
